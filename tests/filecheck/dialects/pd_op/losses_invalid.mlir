// RUN: pir-opt --split-input-file --verify-diagnostics %s

%logits = pd_op.data() {name = "logits"} : tensor<2x8xi64>
%label = pd_op.data() {name = "label"} : tensor<2x1xi64>
// expected-error @below {{the input should hold floats, not int64}}
%softmax, %loss = pd_op.cross_entropy_with_softmax(%logits, %label) : tensor<2x8xi64>, tensor<2x1xi64>

// -----

%logits = pd_op.data() {name = "logits"} : tensor<f32>
%label = pd_op.data() {name = "label"} : tensor<i64>
// expected-error @below {{the input needs at least one dimension}}
%softmax, %loss = pd_op.cross_entropy_with_softmax(%logits, %label) : tensor<f32>, tensor<f32>

// -----

%logits = pd_op.data() {name = "logits"} : tensor<2x8xf32>
%label = pd_op.data() {name = "label"} : tensor<2x1xf32>
// expected-error @below {{label should hold int32 or int64 indices, not float32}}
%softmax, %loss = pd_op.cross_entropy_with_softmax(%logits, %label) : tensor<2x8xf32>, tensor<2x1xf32>

// -----

%logits = pd_op.data() {name = "logits"} : tensor<2x8xf32>
%label = pd_op.data() {name = "label"} : tensor<2x8xi64>
// expected-error @below {{label should hold floats, not int64}}
%softmax, %loss = pd_op.cross_entropy_with_softmax(%logits, %label) {soft_label = true} : tensor<2x8xf32>, tensor<2x1xf32>

// -----

%logits = pd_op.data() {name = "logits"} : tensor<2x8xf32>
%label = pd_op.data() {name = "label"} : tensor<2xi64>
// expected-error @below {{label should have shape [2, 1], but is 2xi64}}
%softmax, %loss = pd_op.cross_entropy_with_softmax(%logits, %label) : tensor<2x8xf32>, tensor<2x1xf32>

// -----

%label = pd_op.data() {name = "label"} : tensor<2x1xi64>
%softmax = pd_op.data() {name = "softmax"} : tensor<2x8xf32>
%dloss = pd_op.data() {name = "dloss"} : tensor<2xf32>
// expected-error @below {{loss_grad is 2xf32, but the loss is 2x1xf32}}
%out = pd_op.cross_entropy_with_softmax_grad(%label, %softmax, %dloss) : tensor<2x8xf32>
