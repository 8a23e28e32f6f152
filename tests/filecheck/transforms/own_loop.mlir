// RUN: pir-opt %s --backward=seeded=true | filecheck %s --check-prefix SEEDED
// RUN: pir-opt %s --stack-ranks="ranks=2 own-scalars=true" | filecheck %s --check-prefix STACKED
// RUN: pir-opt %s --stack-ranks="ranks=2 own-scalars=true shared=scale" | filecheck %s --check-prefix SHARED
// RUN: pir-opt %s --backward=seeded=true --optimizer=kind=hand-over --cut-at-outputs | filecheck %s --check-prefix CUT
// RUN: pir-opt %s --backward=seeded=true --check-finite | filecheck %s --check-prefix FINITE
// RUN: not pir-opt %s --backward=seeded=true --cut-at-outputs --cut-at-outputs 2>&1 | filecheck %s --check-prefix TWICE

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

// STACKED: name = "x"{{.*}} : tensor<8x8xf32>
// STACKED: name = "scale"{{.*}} : tensor<2xf32>
// STACKED: pd_op.expand{{.*}} : tensor<2x4x1xf32>
// STACKED: pd_op.multiply{{.*}} : tensor<8x6xf32>
// SHARED: name = "scale"{{.*}} : tensor<f32>

// CUT: pir.program() {jobs = ["forward:0", "backward:0"]
// CUT: pir.shadow_output({{.*}}) {job = "forward", {{.*}}output_name = "y"}
// CUT-NEXT: pd_op.data() {job = "backward", name = "y@GRAD"
// CUT: pir.hand_over_(%w, {{.*}}, %w_GRAD) {job = "backward"
// TWICE: error: --cut-at-outputs needs a program that has no jobs yet

// FINITE: %[[T:.*]] = pd_op.tanh(
// FINITE: pir.check_finite(%[[T]], {{.*}}what = "tanh at {{.*}}own_loop.mlir:12"
// FINITE: what = "the gradient of tanh at {{.*}}own_loop.mlir:12"
