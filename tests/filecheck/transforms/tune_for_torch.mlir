// RUN: OPT --backward --tune-for-torch | filecheck %s

// Two products of one input are one, and so are their gradients'. What read the first follows.
%x = pir.parameter() {parameter_name = "joined"} : tensor<4x8xf32>
%a = pir.parameter() {parameter_name = "a"} : tensor<8x8xf32>
%b = pir.parameter() {parameter_name = "b"} : tensor<8x8xf32>
%h = pd_op.sin(%x) : tensor<4x8xf32>
%p = pd_op.matmul(%h, %a) {transpose_y = true} : tensor<4x8xf32>
%t = pd_op.sin(%p) : tensor<4x8xf32>
%q = pd_op.matmul(%h, %b) {transpose_y = true} : tensor<4x8xf32>
%r = pd_op.multiply(%t, %q) : tensor<4x8xf32>
%all = pd_op.full_int_array() {value = []} : tensor<0xi64>
%y = pd_op.mean(%r, %all) : tensor<f32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: parameter_name = "joined"
// CHECK: pir.combine(%a, %b)
// CHECK: pd_op.matmul({{.*}} : tensor<4x16xf32>
// CHECK: pd_op.split
// CHECK: pd_op.sin(
// CHECK-NOT: pd_op.matmul(
// CHECK: pd_op.matmul_grad({{.*}} : tensor<4x8xf32>, none
// CHECK: pd_op.matmul_grad({{.*}} : none, tensor<16x8xf32>
// CHECK-NOT: pd_op.matmul_grad

// -----

// Rows that are no multiple of 8 would slow the whole product.
%x = pir.parameter() {parameter_name = "odd"} : tensor<4x8xf32>
%a = pir.parameter() {parameter_name = "a"} : tensor<5x8xf32>
%b = pir.parameter() {parameter_name = "b"} : tensor<5x8xf32>
%h = pd_op.sin(%x) : tensor<4x8xf32>
%p = pd_op.matmul(%h, %a) {transpose_y = true} : tensor<4x5xf32>
%t = pd_op.sin(%p) : tensor<4x5xf32>
%q = pd_op.matmul(%h, %b) {transpose_y = true} : tensor<4x5xf32>
%r = pd_op.multiply(%t, %q) : tensor<4x5xf32>
%all = pd_op.full_int_array() {value = []} : tensor<0xi64>
%y = pd_op.mean(%r, %all) : tensor<f32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: parameter_name = "odd"
// CHECK: pd_op.matmul({{.*}}, %a)
// CHECK: pd_op.matmul({{.*}}, %b)
