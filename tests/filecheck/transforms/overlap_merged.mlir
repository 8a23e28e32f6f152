// RUN: pir-opt --check-each %s --backward --optimizer=kind=adamw --zero=stage=1 --gradient-merge=steps=2 --overlap | filecheck %s

#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<4x6xf32, #mesh, [shard(0)]>
%a = pir.parameter() {parameter_name = "a"} : !dist.tensor<6x8xf32, #mesh, [replicate]>
%b = pir.parameter() {parameter_name = "b"} : !dist.tensor<8x6xf32, #mesh, [replicate]>
%c = pir.parameter() {parameter_name = "c"} : !dist.tensor<6x6xf32, #mesh, [replicate]>
%d = pir.parameter() {parameter_name = "d"} : !dist.tensor<6xf32, #mesh, [replicate]>
%0 = pd_op.matmul(%x, %a) {struct_name = "/layer_0/up/"} : tensor<4x8xf32>
%1 = pd_op.matmul(%0, %b) {struct_name = "/layer_0/down/"} : tensor<4x6xf32>
%2 = pd_op.matmul(%1, %c) {struct_name = "/layer_1/product/"} : tensor<4x6xf32>
%3 = pd_op.add(%2, %d) {struct_name = "/layer_1/bias/"} : tensor<4x6xf32>
%4 = pd_op.squared_l2_norm(%3) : tensor<1xf32>
pir.shadow_output(%4) {output_name = "loss"}

// The later layer's sums are whole first. Each layer has one bucket for its gradients, and one for its new weights.
// CHECK: pd_op.reduce_scatter({{.*}}async_op = true{{.*}}starts_early = true{{.*}} : tensor<1x21xf32>
// CHECK: pd_op.reduce_scatter({{.*}}async_op = true{{.*}}starts_early = true{{.*}} : tensor<1x48xf32>
// CHECK: pd_op.adamw_
// CHECK: pd_op.all_gather({{.*}}a bucket of 2{{.*}} : tensor<2x48xf32>
// CHECK: pd_op.all_gather({{.*}}a bucket of 2{{.*}} : tensor<2x21xf32>
