// RUN: ROUNDTRIP

%x = pd_op.data() {name = "x"} : tensor<2x3x2x4xf32>
%w = pd_op.data() {name = "w"} : tensor<4xf32>
%t = pd_op.data() {name = "t"} : tensor<3x4xf32>
%i = pd_op.data() {name = "i"} : tensor<2x3xi64>
%0, %1 = pd_op.rms_norm(%x, %w) {normalized_shape = [4]} : tensor<2x3x2x4xf32>, tensor<2x3x2xf32>
%2, %3 = pd_op.rms_norm_grad(%x, %w, %1, %0) {normalized_shape = [4]} : tensor<2x3x2x4xf32>, tensor<4xf32>
%4, %5, %6 = pd_op.fused_rotary_position_embedding(%x, %x, %x, %t, %t, %i) {use_neox_rotary_style = false} : tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>
%7, %8, %9 = pd_op.fused_rotary_position_embedding_grad(%t, %t, %i, %4, %5, %6) : tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>

// CHECK: pd_op.rms_norm(%x, %w) {normalized_shape = [4]}
// CHECK: pd_op.rms_norm_grad(%x, %w, %1, %0) {normalized_shape = [4]}
// CHECK: pd_op.fused_rotary_position_embedding(%x, %x, %x, %t, %t, %i) {use_neox_rotary_style = false}
// CHECK: pd_op.fused_rotary_position_embedding_grad(%t, %t, %i, %4, %5, %6)
