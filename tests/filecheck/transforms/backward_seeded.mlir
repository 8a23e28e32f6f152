// RUN: pir-opt %s --backward=seeded=true | filecheck %s --check-prefix SEEDED

%x = pd_op.data() {name = "x"} : tensor<4x8xf32>
%scale = pd_op.data() {name = "scale"} : tensor<f32>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x6xf32>
%h = pd_op.matmul(%x, %w) : tensor<4x6xf32>
%t = pd_op.tanh(%h) : tensor<4x6xf32>
%y = pd_op.multiply(%t, %scale) : tensor<4x6xf32>
pir.shadow_output(%y) {output_name = "y"}

// SEEDED: %y_GRAD = pd_op.data() {name = "y@GRAD"{{.*}} : tensor<4x6xf32>
// SEEDED-NEXT: pd_op.multiply_grad({{.*}}, %y_GRAD)
// SEEDED: output_name = "w@GRAD"
