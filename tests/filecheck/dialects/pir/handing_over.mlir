// RUN: ROUNDTRIP

%w = pir.parameter() {parameter_name = "w"} : tensor<4x2xf32>
%g = pd_op.data() {name = "g"} : tensor<4x2xf32>
%kept = pd_op.data() {name = "kept", persistable = [true]} : tensor<4x2xf32>
%out = pir.hand_over_(%w, %g, %kept) {scale = 0.5} : tensor<4x2xf32>
pir.check_finite(%g) {what = "a gradient"}

// CHECK: pir.hand_over_(%w, %g, %kept) {scale = 0.5} : tensor<4x2xf32>
// CHECK: pir.check_finite(%g{{.*}}) {what = "a gradient"}
