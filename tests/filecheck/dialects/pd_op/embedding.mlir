// RUN: ROUNDTRIP

// A look-up in a whole table.
%ids = pd_op.data() {name = "ids"} : tensor<2x3xi64>
%table = pd_op.data() {name = "table"} : tensor<8x4xf32>
%rows = pd_op.embedding(%ids, %table) {padding_idx = 5} : tensor<2x3x4xf32>
%drows = pd_op.data() {name = "drows"} : tensor<2x3x4xf32>
%dtable = pd_op.embedding_grad(%ids, %table, %drows) {padding_idx = 5} : tensor<8x4xf32>

// CHECK:      pd_op.embedding(%ids, %table) {padding_idx = 5} : tensor<2x3x4xf32>
// CHECK:      pd_op.embedding_grad(%ids, %table, %drows) {padding_idx = 5} : tensor<8x4xf32>

// A look-up in the second half of a table.
%held = pd_op.c_embedding(%table, %ids) {start_index = 8, vocab_size = 16} : tensor<2x3x4xf32>
%dheld = pd_op.c_embedding_grad(%table, %ids, %drows) {start_index = 8} : tensor<8x4xf32>

// CHECK:      pd_op.c_embedding(%table, %ids) {start_index = 8, vocab_size = 16} : tensor<2x3x4xf32>
// CHECK-NEXT: pd_op.c_embedding_grad(%table, %ids, %drows) {start_index = 8} : tensor<8x4xf32>
