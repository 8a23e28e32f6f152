// RUN: PATTERN=FuseGelu --dce --check-each | filecheck %s

// As GPT-2 writes it: 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))).
%x = pd_op.data() {name = "x"} : tensor<4x8xf32>
%half = pd_op.full() {value = 0.5} : tensor<f32>
%one = pd_op.full() {value = 1.0} : tensor<f32>
%small = pd_op.full() {value = 0.044715} : tensor<f32>
%root = pd_op.full() {value = 0.7978845608028654} : tensor<f32>
%cube = pd_op.pow(%x) {y = 3.0} : tensor<4x8xf32>
%a = pd_op.multiply(%cube, %small) : tensor<4x8xf32>
%b = pd_op.add(%x, %a) : tensor<4x8xf32>
%c = pd_op.multiply(%b, %root) : tensor<4x8xf32>
%d = pd_op.tanh(%c) : tensor<4x8xf32>
%e = pd_op.add(%d, %one) : tensor<4x8xf32>
%f = pd_op.multiply(%x, %half) : tensor<4x8xf32>
%y = pd_op.multiply(%f, %e) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}
// With another factor it is another function.
%g = pd_op.multiply(%x, %small) : tensor<4x8xf32>
%z = pd_op.multiply(%g, %x) : tensor<4x8xf32>
pir.shadow_output(%z) {output_name = "z"}

// CHECK-NOT: pd_op.tanh
// CHECK: pd_op.gelu(%x) {approximate = true}
// CHECK-NOT: pd_op.gelu
// CHECK: output_name = "z"
