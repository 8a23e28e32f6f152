// RUN: OPT --backward --recompute-mlps | filecheck %s

%x = pd_op.data() {name = "x"} : tensor<1x64x8xf32>
%up = pir.parameter() {parameter_name = "up"} : tensor<8x32xf32>
%down = pir.parameter() {parameter_name = "down"} : tensor<32x8xf32>
%a = pd_op.matmul(%x, %up) : tensor<1x64x32xf32>
%b = pd_op.tanh(%a) : tensor<1x64x32xf32>
%c = pd_op.matmul(%b, %down) : tensor<1x64x8xf32>
%all = pd_op.full_int_array() {value = []} : tensor<0xi64>
%loss = pd_op.mean(%c, %all) : tensor<f32>
pir.shadow_output(%loss) {output_name = "loss"}

// The matmul that narrows again is not repeated, since backward does not read its result.
// CHECK:      pd_op.mean_grad(
// CHECK-NEXT: %[[A:.*]] = pd_op.matmul(%x, %up) {bwd_recompute_id = 0
// CHECK-NEXT: %[[B:.*]] = pd_op.tanh(%[[A]]) {bwd_recompute_id = 0
// CHECK-NEXT: pd_op.matmul_grad(%[[B]], %down
