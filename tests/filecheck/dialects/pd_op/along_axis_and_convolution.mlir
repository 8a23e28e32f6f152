// RUN: ROUNDTRIP

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%i = pd_op.data() {name = "i"} : tensor<2x4xi64>
%image = pd_op.data() {name = "image"} : tensor<1x2x4x4xf32>
%filter = pd_op.data() {name = "filter"} : tensor<2x2x1x1xf32>
%0 = pd_op.log1p(%x) : tensor<2x4xf32>
%1 = pd_op.expm1(%x) : tensor<2x4xf32>
%2 = pd_op.floor(%x) : tensor<2x4xf32>
%3 = pd_op.ceil(%x) : tensor<2x4xf32>
%4 = pd_op.floor_grad(%x) : tensor<2x4xf32>
%5 = pd_op.ceil_grad(%x) : tensor<2x4xf32>
%6 = pd_op.log1p_grad(%x, %x) : tensor<2x4xf32>
%7 = pd_op.expm1_grad(%x, %x) : tensor<2x4xf32>
%8 = pd_op.take_along_axis(%x, %i) {axis = 1} : tensor<2x4xf32>
%9 = pd_op.take_along_axis_grad(%x, %i, %x) {axis = 1} : tensor<2x4xf32>
%10 = pd_op.put_along_axis(%x, %i, %x) {axis = 1, reduce = "add"} : tensor<2x4xf32>
%11 = pd_op.argsort_grad(%i, %x, %x) : tensor<2x4xf32>
%12 = pd_op.conv2d(%image, %filter) {groups = 1} : tensor<1x2x4x4xf32>
%13, %14 = pd_op.argsort(%x) {descending = true} : tensor<2x4xf32>, tensor<2x4xi64>
%15, %16 = pd_op.conv2d_grad(%image, %filter, %image) : tensor<1x2x4x4xf32>, tensor<2x2x1x1xf32>

// CHECK: pd_op.log1p(%x) : tensor<2x4xf32>
// CHECK: pd_op.expm1(%x) : tensor<2x4xf32>
// CHECK: pd_op.floor(%x) : tensor<2x4xf32>
// CHECK: pd_op.ceil(%x) : tensor<2x4xf32>
// CHECK: pd_op.floor_grad(%x) : tensor<2x4xf32>
// CHECK: pd_op.ceil_grad(%x) : tensor<2x4xf32>
// CHECK: pd_op.log1p_grad(%x, %x) : tensor<2x4xf32>
// CHECK: pd_op.expm1_grad(%x, %x) : tensor<2x4xf32>
// CHECK: pd_op.take_along_axis(%x, %i) {axis = 1} : tensor<2x4xf32>
// CHECK: pd_op.take_along_axis_grad(%x, %i, %x) {axis = 1} : tensor<2x4xf32>
// CHECK: pd_op.put_along_axis(%x, %i, %x) {axis = 1, reduce = "add"} : tensor<2x4xf32>
// CHECK: pd_op.argsort_grad(%i, %x, %x) : tensor<2x4xf32>
// CHECK: pd_op.conv2d(%image, %filter) {groups = 1} : tensor<1x2x4x4xf32>
// CHECK: pd_op.argsort(%x) {descending = true} : tensor<2x4xf32>, tensor<2x4xi64>
// CHECK: pd_op.conv2d_grad(%image, %filter, %image) : tensor<1x2x4x4xf32>, tensor<2x2x1x1xf32>
