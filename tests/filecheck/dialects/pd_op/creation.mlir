// RUN: ROUNDTRIP

// Shapes.
%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%sizes = pd_op.shape(%x) : tensor<2xi32>
%sizes64 = pd_op.shape64(%x) : tensor<2xi64>

// CHECK:      pd_op.shape(%x) : tensor<2xi32>
// CHECK-NEXT: pd_op.shape64(%x) : tensor<2xi64>

// Filled tensors.
%seven = pd_op.full() {value = 7.0} : tensor<1xf32>
%sevens = pd_op.full_like(%x, %seven) {dtype = "int64"} : tensor<2x4xi64>
%shape = pd_op.full_int_array() {value = [3, 5]} : tensor<2xi64>
%filled = pd_op.full_with_tensor(%seven, %shape) {dtype = "float32"} : tensor<3x5xf32>

// CHECK:      [[seven:%[0-9]+]] = pd_op.full() {value = 7.0} : tensor<1xf32>
// CHECK-NEXT: pd_op.full_like(%x, [[seven]]) {dtype = "int64"} : tensor<2x4xi64>
// CHECK-NEXT: [[shape:%[0-9]+]] = pd_op.full_int_array() {value = [3, 5]} : tensor<2xi64>
// CHECK-NEXT: pd_op.full_with_tensor([[seven]], [[shape]]) {dtype = "float32"} : tensor<3x5xf32>

// Ranges and listed values.
%start = pd_op.full() {value = 1} : tensor<1xi64>
%end = pd_op.full() {value = 8} : tensor<1xi64>
%step = pd_op.full() {value = 2} : tensor<1xi64>
%odd = pd_op.arange(%start, %end, %step) {dtype = "int32"} : tensor<4xi32>
%listed = pd_op.assign_value() {dtype = "float32", shape = [2], values = [1.5, -2.0]} : tensor<2xf32>
%listed_ = pd_op.assign_value_(%listed) {values = [3.0, 4.0]} : tensor<2xf32>

// CHECK:      [[start:%[0-9]+]] = pd_op.full() {value = 1} : tensor<1xi64>
// CHECK-NEXT: [[end:%[0-9]+]] = pd_op.full() {value = 8} : tensor<1xi64>
// CHECK-NEXT: [[step:%[0-9]+]] = pd_op.full() {value = 2} : tensor<1xi64>
// CHECK-NEXT: [[odd:%[0-9]+]] = pd_op.arange([[start]], [[end]], [[step]]) {dtype = "int32"} : tensor<4xi32>
// CHECK-NEXT: [[listed:%[0-9]+]] = pd_op.assign_value() {dtype = "float32", shape = [2], values = [1.5, -2.0]} : tensor<2xf32>
// CHECK-NEXT: pd_op.assign_value_([[listed]]) {values = [3.0, 4.0]} : tensor<2xf32>

// One-hot rows.
%classes = pd_op.full() {value = 8} : tensor<1xi64>
%hot = pd_op.one_hot(%odd, %classes) : tensor<4x8xf32>

// CHECK:      [[classes:%[0-9]+]] = pd_op.full() {value = 8} : tensor<1xi64>
// CHECK-NEXT: pd_op.one_hot([[odd]], [[classes]]) : tensor<4x8xf32>
