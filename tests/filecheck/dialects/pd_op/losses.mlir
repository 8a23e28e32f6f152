// RUN: ROUNDTRIP

// A class for each row.
%logits = pd_op.data() {name = "logits"} : tensor<2x8xf32>
%label = pd_op.data() {name = "label"} : tensor<2x1xi64>
%softmax, %loss = pd_op.cross_entropy_with_softmax(%logits, %label) {ignore_index = 0} : tensor<2x8xf32>, tensor<2x1xf32>
%dloss = pd_op.data() {name = "dloss"} : tensor<2x1xf32>
%dlogits = pd_op.cross_entropy_with_softmax_grad(%label, %softmax, %dloss) {ignore_index = 0} : tensor<2x8xf32>

// CHECK:      [[softmax:%[0-9]+]], {{%[0-9]+}} = pd_op.cross_entropy_with_softmax(%logits, %label) {ignore_index = 0} : tensor<2x8xf32>, tensor<2x1xf32>
// CHECK:      pd_op.cross_entropy_with_softmax_grad(%label, [[softmax]], %dloss) {ignore_index = 0} : tensor<2x8xf32>

// A distribution for each column.
%target = pd_op.data() {name = "target"} : tensor<2x8xf32>
%soft, %soft_loss = pd_op.cross_entropy_with_softmax(%logits, %target) {axis = 0, soft_label = true} : tensor<2x8xf32>, tensor<1x8xf32>

// CHECK:      pd_op.cross_entropy_with_softmax(%logits, %target) {axis = 0, soft_label = true} : tensor<2x8xf32>, tensor<1x8xf32>

%parallel, %parallel_loss = pd_op.c_softmax_with_cross_entropy(%logits, %label) {nranks = 2} : tensor<2x8xf32>, tensor<2x1xf32>

// CHECK: pd_op.c_softmax_with_cross_entropy(%logits, %label) {nranks = 2} : tensor<2x8xf32>, tensor<2x1xf32>
