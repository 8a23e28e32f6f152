// RUN: OPT --backward --recompute=keep=100 | filecheck %s --check-prefix ALL
// RUN: OPT --backward --recompute=keep=60 | filecheck %s --check-prefix HALF
// RUN: OPT --backward --recompute=keep=0 | filecheck %s --check-prefix NONE

%x = pd_op.data() {name = "x"} : tensor<512x256xf32>
%up = pir.parameter() {parameter_name = "up"} : tensor<256x512xf32>
%down = pir.parameter() {parameter_name = "down"} : tensor<512x8xf32>
%a = pd_op.matmul(%x, %up) {fwd_recompute_id = 0} : tensor<512x512xf32>
%b = pd_op.sin(%a) : tensor<512x512xf32>
%c = pd_op.matmul(%b, %down) {fwd_recompute_id = 0} : tensor<512x8xf32>
%loss = pd_op.squared_l2_norm(%c) : tensor<1xf32>
pir.shadow_output(%loss) {output_name = "loss"}

// ALL-NOT: bwd_recompute_id

// One of two equal tensors may stay, and the sine is quicker to repeat than the matmul.
// HALF:     %[[A:.*]] = pd_op.matmul(%x, %up)
// HALF-NOT: pd_op.matmul(%x, %up)
// HALF:     pd_op.sin(%[[A]]) {bwd_recompute_id = 0

// NONE:      %[[A:.*]] = pd_op.matmul(%x, %up) {bwd_recompute_id = 0
// NONE-NEXT: pd_op.sin(%[[A]]) {bwd_recompute_id = 0
