// RUN: pir-opt %s --backward --optimizer=kind=sgd --zero=stage=3 --overlap -o %t
// RUN: pir-opt --check-each %t --tune-for-torch=compiled=true | filecheck %s

#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<4x8xf32, #mesh, [shard(0)]>
%a = pir.parameter() {parameter_name = "a"} : !dist.tensor<8x8xf32, #mesh, [replicate]>
%b = pir.parameter() {parameter_name = "b"} : !dist.tensor<8x8xf32, #mesh, [replicate]>
%0 = pd_op.matmul(%x, %a) {struct_name = "/layer_0/"} : tensor<4x8xf32>
%1 = pd_op.matmul(%0, %b) {struct_name = "/layer_1/"} : tensor<4x8xf32>
%2 = pd_op.add(%0, %1) {struct_name = "/layer_1/"} : tensor<4x8xf32>
%3 = pd_op.squared_l2_norm(%2) : tensor<1xf32>
pir.shadow_output(%3) {output_name = "loss"}

// The gradients of a layer's input are summed before its weight's leaves, and so in the same compiled function.
// CHECK:      pd_op.matmul_grad({{.*}}/layer_1/
// CHECK-NEXT: pir.combine
// CHECK-NEXT: pd_op.add_n({{.*}}/layer_1/
// CHECK:      pd_op.reduce_scatter({{.*}}/layer_1/
