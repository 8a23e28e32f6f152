// RUN: pir-opt %s --layout="dp=2 tp=2 zero=1 global-batch=8" | filecheck %s
// RUN: pir-opt %s --layout="dp=2 tp=2 zero=1 dtype=f32 lower=false" -o %t.step
// RUN: pir-opt %s --layout="dp=2 tp=2 zero=1 dtype=f32" -o %t.ranks
// RUN: pir-check --strict %t.step %t.ranks
// RUN: pir-opt %s --layout="dp=2 tp=2 zero=1 dtype=f32 tiles=2 offload=optimizer" -o %t.fitted
// RUN: filecheck %s --check-prefix FITTED < %t.fitted
// RUN: pir-check --strict %t.step %t.fitted
// RUN: not pir-opt %s --layout="dp=3" 2>&1 | filecheck %s --check-prefix ROWS
// RUN: not pir-opt %s --layout="dp=2 ep=2" 2>&1 | filecheck %s --check-prefix EXPERTS

%x = pd_op.data() {name = "x"} : tensor<4x8x16xf32>
%up = pir.parameter() {parameter_name = "up"} : tensor<16x32xf32>
%down = pir.parameter() {parameter_name = "down"} : tensor<32x16xf32>
%up2 = pir.parameter() {parameter_name = "up2"} : tensor<16x32xf32>
%down2 = pir.parameter() {parameter_name = "down2"} : tensor<32x16xf32>
%a = pd_op.matmul(%x, %up) : tensor<4x8x32xf32>
%b = pd_op.tanh(%a) : tensor<4x8x32xf32>
%c = pd_op.matmul(%b, %down) : tensor<4x8x16xf32>
%d = pd_op.tanh(%c) : tensor<4x8x16xf32>
%e = pd_op.matmul(%d, %up2) : tensor<4x8x32xf32>
%f = pd_op.tanh(%e) : tensor<4x8x32xf32>
%g = pd_op.matmul(%f, %down2) : tensor<4x8x16xf32>
%all = pd_op.full_int_array() {value = []} : tensor<0xi64>
%loss = pd_op.mean(%g, %all) : tensor<f32>
pir.shadow_output(%loss) {output_name = "loss"}

// CHECK: jobs = ["forward:0", "backward:0", "forward:1", "backward:1", "optimizer:0"], ranks = #dist.ranks<[0, 1, 2, 3]>
// CHECK: pd_op.all_reduce{{.*}}[tp]
// CHECK: pd_op.reduce_scatter{{.*}}[dp]
// CHECK: pd_op.adamw_
// CHECK: pd_op.all_gather{{.*}}[dp]
// FITTED: pir.tiled
// FITTED: pir.write_back_
// ROWS: error: dp times micro-batch is not the program{{.}}s batch of 4
// EXPERTS: error: the layout does not suit the program: the model has no experts
