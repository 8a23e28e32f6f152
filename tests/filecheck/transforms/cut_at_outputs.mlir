// RUN: pir-opt %s --backward=seeded=true --optimizer=kind=hand-over --cut-at-outputs | filecheck %s --check-prefix CUT
// RUN: not pir-opt %s --backward=seeded=true --cut-at-outputs --cut-at-outputs 2>&1 | filecheck %s --check-prefix TWICE

%x = pd_op.data() {name = "x"} : tensor<4x8xf32>
%scale = pd_op.data() {name = "scale"} : tensor<f32>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x6xf32>
%h = pd_op.matmul(%x, %w) : tensor<4x6xf32>
%t = pd_op.tanh(%h) : tensor<4x6xf32>
%y = pd_op.multiply(%t, %scale) : tensor<4x6xf32>
pir.shadow_output(%y) {output_name = "y"}

// CUT: pir.program() {jobs = ["forward:0", "backward:0"]
// CUT: pir.shadow_output({{.*}}) {job = "forward", {{.*}}output_name = "y"}
// CUT-NEXT: pd_op.data() {job = "backward", name = "y@GRAD"
// CUT: pir.hand_over_(%w, {{.*}}, %w_GRAD) {job = "backward"
// TWICE: error: --cut-at-outputs needs a program that has no jobs yet
