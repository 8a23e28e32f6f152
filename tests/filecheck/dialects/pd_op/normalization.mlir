// RUN: ROUNDTRIP

// Softmax and its logarithm.
%x = pd_op.data() {name = "x"} : tensor<2x3x4xbf16>
%p = pd_op.softmax(%x) {axis = 1} : tensor<2x3x4xbf16>
%dout = pd_op.data() {name = "dout"} : tensor<2x3x4xbf16>
%p_dx = pd_op.softmax_grad(%p, %dout) {axis = 1} : tensor<2x3x4xbf16>
%log_p = pd_op.log_softmax(%x) {axis = -2} : tensor<2x3x4xbf16>
%log_p_dx = pd_op.log_softmax_grad(%log_p, %dout) {axis = -2} : tensor<2x3x4xbf16>

// CHECK:      [[p:%[0-9]+]] = pd_op.softmax(%x) {axis = 1} : tensor<2x3x4xbf16>
// CHECK:      pd_op.softmax_grad([[p]], %dout) {axis = 1} : tensor<2x3x4xbf16>
// CHECK-NEXT: [[log_p:%[0-9]+]] = pd_op.log_softmax(%x) {axis = -2} : tensor<2x3x4xbf16>
// CHECK-NEXT: pd_op.log_softmax_grad([[log_p]], %dout) {axis = -2} : tensor<2x3x4xbf16>

// The statistics of 16-bit floats have 32 bits.
%scale = pd_op.data() {name = "scale"} : tensor<12xf32>
%bias = pd_op.data() {name = "bias"} : tensor<12xf32>
%y, %mean, %variance = pd_op.layer_norm(%x, %scale, %bias) {epsilon = 0.001} : tensor<2x3x4xbf16>, tensor<2xf32>, tensor<2xf32>
%dx, %dscale, %dbias = pd_op.layer_norm_grad(%x, %scale, %bias, %mean, %variance, %dout) {epsilon = 0.001} : tensor<2x3x4xbf16>, tensor<12xf32>, tensor<12xf32>

// CHECK:      {{%[0-9]+}}, [[mean:%[0-9]+]], [[variance:%[0-9]+]] = pd_op.layer_norm(%x, %scale, %bias) {epsilon = 0.001} : tensor<2x3x4xbf16>, tensor<2xf32>, tensor<2xf32>
// CHECK-NEXT: pd_op.layer_norm_grad(%x, %scale, %bias, [[mean]], [[variance]], %dout) {epsilon = 0.001} : tensor<2x3x4xbf16>, tensor<12xf32>, tensor<12xf32>

// Scale and bias are optional.
%null = pir.null() : none
%z, %z_mean, %z_variance = pd_op.layer_norm(%x, %null, %null) {begin_norm_axis = 2} : tensor<2x3x4xbf16>, tensor<2x3xf32>, tensor<2x3xf32>

// CHECK:      [[null:%[0-9]+]] = pir.null() : none
// CHECK-NEXT: pd_op.layer_norm(%x, [[null]], [[null]]) {begin_norm_axis = 2} : tensor<2x3x4xbf16>, tensor<2x3xf32>, tensor<2x3xf32>
