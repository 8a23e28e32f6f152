// RUN: ROUNDTRIP

%x = pd_op.data() {name = "x"} : tensor<6x2x8xf32>
%ids = pd_op.data() {name = "ids"} : tensor<6x2xi64>
%up = pd_op.data() {name = "up"} : tensor<4x2x16x8xf32>
%down = pd_op.data() {name = "down"} : tensor<4x8x16xf32>
%y = pir.expert_ffn(%x, %ids, %up, %down) {activation = "relu"} : tensor<6x2x8xf32>
%a, %b, %c = pir.expert_ffn_grad(%x, %ids, %up, %down, %y) {activation = "relu"} : tensor<6x2x8xf32>, tensor<4x2x16x8xf32>, tensor<4x8x16xf32>
%again, %kept = pir.expert_ffn_keeping(%x, %ids, %up, %down) : tensor<6x2x8xf32>, tensor<12x32xf32>
%d, %e, %f, %none = pir.expert_ffn_grad_from_kept(%x, %ids, %up, %down, %y, %kept) : tensor<6x2x8xf32>, tensor<4x2x16x8xf32>, tensor<4x8x16xf32>, none
%bias = pd_op.data() {name = "bias"} : tensor<4x2x16xf32>
%z = pir.biased_expert_ffn(%x, %ids, %up, %down, %bias) {limit = 7.0, shift = 1.0} : tensor<6x2x8xf32>
%g, %h, %i, %j = pir.biased_expert_ffn_grad(%x, %ids, %up, %down, %bias, %z) : tensor<6x2x8xf32>, tensor<4x2x16x8xf32>, tensor<4x8x16xf32>, tensor<4x2x16xf32>
%sent = pir.all_to_all_v(%x, %ids) {experts_per_rank = 2} : tensor<?x8xf32>
%back = pir.all_to_all_v(%sent, %ids) {experts_per_rank = 2, returns = true} : tensor<6x2x8xf32>

// CHECK: pir.expert_ffn(%x, %ids, %up, %down) {activation = "relu"}
// CHECK: pir.expert_ffn_grad(%x, %ids, %up, %down,
// CHECK: pir.expert_ffn_keeping(%x, %ids, %up, %down) : tensor<6x2x8xf32>, tensor<12x32xf32>
// CHECK: pir.expert_ffn_grad_from_kept(%x, %ids, %up, %down,
// CHECK: pir.biased_expert_ffn(%x, %ids, %up, %down, %bias) {limit = 7.0
// CHECK: pir.biased_expert_ffn_grad(%x, %ids, %up, %down, %bias,
// CHECK: pir.all_to_all_v(%x, %ids) {experts_per_rank = 2} : tensor<?x8xf32>
