// RUN: ROUNDTRIP

// A dynamic number of rows, and a gradient that nothing needs.
%x = pd_op.data() {name = "x"} : tensor<?x4xbf16>
%w = pd_op.data() {name = "w"} : tensor<2x4xbf16>
%y = pd_op.matmul(%x, %w) {op_role = "forward", transpose_y = true} : tensor<?x2xbf16>
%dx, %dw = pd_op.matmul_grad(%x, %w, %y) {op_role = "backward", transpose_y = true} : none, tensor<2x4xbf16>

// CHECK:      [[y:%[0-9]+]] = pd_op.matmul(%x, %w) {op_role = "forward", transpose_y = true} : tensor<?x2xbf16>
// CHECK-NEXT: pd_op.matmul_grad(%x, %w, [[y]]) {op_role = "backward", transpose_y = true} : none, tensor<2x4xbf16>

// Batches broadcast, and a vector loses its dimension.
%a = pd_op.data() {name = "a"} : tensor<5x1x4x3xf32>
%b = pd_op.data() {name = "b"} : tensor<6x4x2xf32>
%batched = pd_op.matmul(%a, %b) {transpose_x = true} : tensor<5x6x3x2xf32>
%v = pd_op.data() {name = "v"} : tensor<4xf32>
%dot = pd_op.matmul(%v, %v) : tensor<f32>

// CHECK:      pd_op.matmul(%a, %b) {transpose_x = true} : tensor<5x6x3x2xf32>
// CHECK:      pd_op.matmul(%v, %v) : tensor<f32>
