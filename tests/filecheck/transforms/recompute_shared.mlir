// RUN: OPT --backward --recompute | filecheck %s

%x = pd_op.data() {name = "x"} : tensor<4x4xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<4x4xf32>
%0 = pd_op.matmul(%x, %w) {fwd_recompute_id = 0} : tensor<4x4xf32>
%table = pd_op.exp(%x) : tensor<4x4xf32>
%1 = pd_op.sin(%0) : tensor<4x4xf32>
%2 = pd_op.multiply(%1, %table) {fwd_recompute_id = 0} : tensor<4x4xf32>
%3 = pd_op.sin(%2) {fwd_recompute_id = 1} : tensor<4x4xf32>
%4 = pd_op.multiply(%3, %table) {fwd_recompute_id = 1} : tensor<4x4xf32>
%loss = pd_op.squared_l2_norm(%4) : tensor<1xf32>
pir.shadow_output(%loss) {output_name = "loss"}

// Both segments read the table, so it is kept, and the first is not recomputed before the second's backward is over.
// CHECK:     pd_op.exp(
// CHECK-NOT: pd_op.exp(
// CHECK:     pd_op.sin_grad(
// CHECK:     pd_op.matmul(%x, %w) {bwd_recompute_id = 0
