// RUN: ROUNDTRIP

// Slices. `decrease_axis` drops a dimension.
%x = pd_op.data() {name = "x"} : tensor<3x8xf32>
%starts = pd_op.full_int_array() {value = [1]} : tensor<1xi64>
%ends = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
%column = pd_op.slice(%x, %starts, %ends) {axes = [1], decrease_axis = [1]} : tensor<3xf32>
%column_dx = pd_op.slice_grad(%x, %column, %starts, %ends) {axes = [1], decrease_axis = [1]} : tensor<3x8xf32>
%far = pd_op.full_int_array() {value = [100]} : tensor<1xi64>
%strides = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
%odd = pd_op.strided_slice(%x, %starts, %far, %strides) {axes = [1]} : tensor<3x4xf32>
%odd_dx = pd_op.strided_slice_grad(%x, %odd, %starts, %far, %strides) {axes = [1]} : tensor<3x8xf32>

// CHECK:      [[starts:%[0-9]+]] = pd_op.full_int_array() {value = [1]} : tensor<1xi64>
// CHECK-NEXT: [[ends:%[0-9]+]] = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
// CHECK-NEXT: [[column:%[0-9]+]] = pd_op.slice(%x, [[starts]], [[ends]]) {axes = [1], decrease_axis = [1]} : tensor<3xf32>
// CHECK-NEXT: pd_op.slice_grad(%x, [[column]], [[starts]], [[ends]]) {axes = [1], decrease_axis = [1]} : tensor<3x8xf32>
// CHECK-NEXT: [[far:%[0-9]+]] = pd_op.full_int_array() {value = [100]} : tensor<1xi64>
// CHECK-NEXT: [[strides:%[0-9]+]] = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
// CHECK-NEXT: [[odd:%[0-9]+]] = pd_op.strided_slice(%x, [[starts]], [[far]], [[strides]]) {axes = [1]} : tensor<3x4xf32>
// CHECK-NEXT: pd_op.strided_slice_grad(%x, [[odd]], [[starts]], [[far]], [[strides]]) {axes = [1]} : tensor<3x8xf32>

// Padding.
%fill = pd_op.full() {value = 1.5} : tensor<1xf32>
%padded = pd_op.pad(%x, %fill) {paddings = [0, 1, 2, 0]} : tensor<4x10xf32>
%padded_dx = pd_op.pad_grad(%x, %padded, %fill) {paddings = [0, 1, 2, 0]} : tensor<3x8xf32>

// CHECK:      [[fill:%[0-9]+]] = pd_op.full() {value = 1.5} : tensor<1xf32>
// CHECK-NEXT: [[padded:%[0-9]+]] = pd_op.pad(%x, [[fill]]) {paddings = [0, 1, 2, 0]} : tensor<4x10xf32>
// CHECK-NEXT: pd_op.pad_grad(%x, [[padded]], [[fill]]) {paddings = [0, 1, 2, 0]} : tensor<3x8xf32>

// Entries by index.
%index = pd_op.data() {name = "index"} : tensor<5xi32>
%axis = pd_op.full() {value = 1} : tensor<1xi64>
%picked = pd_op.gather(%x, %index, %axis) : tensor<3x5xf32>
%picked_dx = pd_op.gather_grad(%x, %index, %picked, %axis) : tensor<3x8xf32>

// CHECK:      [[axis:%[0-9]+]] = pd_op.full() {value = 1} : tensor<1xi64>
// CHECK-NEXT: [[picked:%[0-9]+]] = pd_op.gather(%x, %index, [[axis]]) : tensor<3x5xf32>
// CHECK-NEXT: pd_op.gather_grad(%x, %index, [[picked]], [[axis]]) : tensor<3x8xf32>

// Triangles.
%lower = pd_op.tril(%x) {diagonal = -1} : tensor<3x8xf32>
%lower_dx = pd_op.tril_grad(%lower) {diagonal = -1} : tensor<3x8xf32>
%upper = pd_op.triu(%x) {diagonal = 2} : tensor<3x8xf32>
%upper_dx = pd_op.triu_grad(%upper) {diagonal = 2} : tensor<3x8xf32>

// CHECK:      [[lower:%[0-9]+]] = pd_op.tril(%x) {diagonal = -1} : tensor<3x8xf32>
// CHECK-NEXT: pd_op.tril_grad([[lower]]) {diagonal = -1} : tensor<3x8xf32>
// CHECK-NEXT: [[upper:%[0-9]+]] = pd_op.triu(%x) {diagonal = 2} : tensor<3x8xf32>
// CHECK-NEXT: pd_op.triu_grad([[upper]]) {diagonal = 2} : tensor<3x8xf32>
