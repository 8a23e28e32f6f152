// RUN: pir-opt %s --stack-ranks="ranks=2 own-scalars=true" | filecheck %s --check-prefix STACKED
// RUN: pir-opt %s --stack-ranks="ranks=2 own-scalars=true shared=scale" | filecheck %s --check-prefix SHARED

%x = pd_op.data() {name = "x"} : tensor<4x8xf32>
%scale = pd_op.data() {name = "scale"} : tensor<f32>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x6xf32>
%h = pd_op.matmul(%x, %w) : tensor<4x6xf32>
%t = pd_op.tanh(%h) : tensor<4x6xf32>
%y = pd_op.multiply(%t, %scale) : tensor<4x6xf32>
pir.shadow_output(%y) {output_name = "y"}

// STACKED: name = "x"{{.*}} : tensor<8x8xf32>
// STACKED: name = "scale"{{.*}} : tensor<2xf32>
// STACKED: pd_op.expand{{.*}} : tensor<2x4x1xf32>
// STACKED: pd_op.multiply{{.*}} : tensor<8x6xf32>
// SHARED: name = "scale"{{.*}} : tensor<f32>

// Attention runs once for all ranks, though its seed has no rows.
%q = pd_op.data() {name = "q"} : tensor<2x6x2x4xf32>
%out, %softmax, %lse, %seed = pd_op.flash_attn(%q, %q, %q) : tensor<2x6x2x4xf32>, none, tensor<2x2x6xf32>, tensor<2xi64>
pir.shadow_output(%out) {output_name = "out"}
// STACKED: pd_op.flash_attn{{.*}} : tensor<4x6x2x4xf32>
// STACKED-NOT: pd_op.flash_attn
