// RUN: ROUNDTRIP

%x = pd_op.data() {name = "x"} : tensor<4x16xbf16>
%w = pd_op.data() {name = "w"} : tensor<16x16xf8E5M2>
%one = pd_op.data() {name = "one"} : tensor<1x1xf32>
%scale = pir.float8_scale(%x) {axes = [1]} : tensor<4x1xf32>
%small = pir.quantize(%x, %scale) : tensor<4x16xf8E4M3FN>
%y = pir.scaled_matmul(%small, %w, %scale, %one) : tensor<4x16xbf16>

// CHECK: pir.float8_scale(%x) {axes = {{.*}}} : tensor<4x1xf32>
// CHECK: pir.quantize(%x, %0) : tensor<4x16xf8E4M3FN>
// CHECK: pir.scaled_matmul(%1, %w, %0, %one) : tensor<4x16xbf16>
