// RUN: pir-opt --split-input-file --verify-diagnostics %s

%ids = pd_op.data() {name = "ids"} : tensor<2xf32>
%table = pd_op.data() {name = "table"} : tensor<8x4xf32>
// expected-error @below {{x should hold int32 or int64 indices, not float32}}
%out = pd_op.embedding(%ids, %table) : tensor<2x4xf32>

// -----

%table = pd_op.data() {name = "table"} : tensor<8xf32>
%ids = pd_op.data() {name = "ids"} : tensor<2xi64>
// expected-error @below {{weight should be a matrix, not 8xf32}}
%out = pd_op.c_embedding(%table, %ids) : tensor<2xf32>
