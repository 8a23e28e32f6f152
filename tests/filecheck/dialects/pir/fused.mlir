// RUN: ROUNDTRIP

%x = pd_op.data() {name = "x"} : tensor<6x8xbf16>
%w = pd_op.data() {name = "w"} : tensor<5x8xbf16>
%label = pd_op.data() {name = "label"} : tensor<6xi64>
%none = pir.null() : none
%y = pir.geglu(%x, %x) {approximate = true} : tensor<6x8xbf16>
%a, %b = pir.geglu_grad(%x, %x, %y) {approximate = true} : tensor<6x8xbf16>, tensor<6x8xbf16>
%loss, %sum, %dx, %dw, %db = pir.linear_cross_entropy(%x, %w, %none, %label) {summed = true, transpose_y = true} : tensor<f32>, tensor<6xf32>, tensor<6x8xbf16>, tensor<5x8xf32>, none
%gx, %gw, %gb = pir.linear_cross_entropy_grad(%x, %w, %none, %label, %sum, %sum) {transpose_y = true} : tensor<6x8xbf16>, tensor<5x8xbf16>, none
%top, %total, %picked = pir.softmax_parts(%x, %w, %none, %label) {start_index = 5, transpose_y = true, vocab_size = 10} : tensor<6x1xf32>, tensor<6x1xf32>, tensor<6x1xf32>

// CHECK: pir.geglu(%x, %x) {approximate = true}
// CHECK: pir.geglu_grad(%x, %x,
// CHECK: pir.linear_cross_entropy(%x, %w, %0, %label) {summed = true, transpose_y = true} : tensor<f32>, tensor<6xf32>, tensor<6x8xbf16>, tensor<5x8xf32>, none
// CHECK: pir.linear_cross_entropy_grad(%x, %w, %0, %label,
// CHECK: pir.softmax_parts(%x, %w, %0, %label) {start_index = 5, transpose_y = true, vocab_size = 10}
