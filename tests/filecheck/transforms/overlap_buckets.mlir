// RUN: pir-opt --check-each %s --backward --optimizer=kind=sgd --zero=stage=3 --overlap | filecheck %s
// RUN: pir-opt --check-each %s --backward --optimizer=kind=sgd --zero=stage=3 --overlap=memory=0 | filecheck %s --check-prefix=TIGHT

// The tiles are uneven, and the weights are split along different dimensions.
#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<4x5xf32, #mesh, [shard(0)]>
%a = pir.parameter() {parameter_name = "a"} : !dist.tensor<5x8xf32, #mesh, [replicate]>
%b = pir.parameter() {parameter_name = "b"} : !dist.tensor<8x5xf32, #mesh, [replicate]>
%c = pir.parameter() {parameter_name = "c"} : !dist.tensor<5x5xf32, #mesh, [replicate]>
%d = pir.parameter() {parameter_name = "d"} : !dist.tensor<5xf32, #mesh, [replicate]>
%0 = pd_op.matmul(%x, %a) {struct_name = "/layer_0/up/"} : tensor<4x8xf32>
%1 = pd_op.matmul(%0, %b) {struct_name = "/layer_0/down/"} : tensor<4x5xf32>
%2 = pd_op.matmul(%1, %c) {struct_name = "/layer_1/product/"} : tensor<4x5xf32>
%3 = pd_op.add(%2, %d) {struct_name = "/layer_1/bias/"} : tensor<4x5xf32>
%4 = pd_op.squared_l2_norm(%3) : tensor<1xf32>
pir.shadow_output(%4) {output_name = "loss"}

// CHECK: pd_op.all_gather({{.*}}a bucket of 2{{.*}} : tensor<2x40xf32>
// CHECK: pd_op.all_gather({{.*}}async_op = true, cause = "a bucket of 2{{.*}} : tensor<2x18xf32>
// CHECK: pd_op.matmul(%x,
// CHECK: pd_op.reduce_scatter({{.*}}async_op = true, cause = "a bucket of 2{{.*}} : tensor<1x18xf32>
// CHECK: pd_op.matmul_grad(%x,
// CHECK: pd_op.reduce_scatter({{.*}}a bucket of 2{{.*}} : tensor<1x40xf32>

// TIGHT-NOT: a bucket of
