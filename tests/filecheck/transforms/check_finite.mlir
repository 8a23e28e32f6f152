// RUN: pir-opt %s --backward=seeded=true --check-finite | filecheck %s --check-prefix FINITE

%x = pd_op.data() {name = "x"} : tensor<4x8xf32>
%scale = pd_op.data() {name = "scale"} : tensor<f32>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x6xf32>
%h = pd_op.matmul(%x, %w) : tensor<4x6xf32>
%t = pd_op.tanh(%h) : tensor<4x6xf32>
%y = pd_op.multiply(%t, %scale) : tensor<4x6xf32>
pir.shadow_output(%y) {output_name = "y"}

// FINITE: %[[T:.*]] = pd_op.tanh(
// FINITE: pir.check_finite(%[[T]], {{.*}}what = "tanh at {{.*}}check_finite.mlir:7"
// FINITE: what = "the gradient of tanh at {{.*}}check_finite.mlir:7"
