// RUN: OPT --shard-layers="tp=2 sp=true" --backward --regather --dist-to-dense | filecheck %s
// RUN: OPT --shard-layers="tp=2 sp=true" --backward --dist-to-dense | filecheck %s --check-prefix KEPT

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

// Backward gathers the same shard again.
// CHECK: pd_op.all_gather(%[[SHARD:[0-9]+]]) {{.*}}fwd_recompute_id = 1
// CHECK: pd_op.all_gather(%[[SHARD]]) {bwd_recompute_id = 1
// KEPT-NOT: bwd_recompute_id
