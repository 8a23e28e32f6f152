// RUN: ROUNDTRIP

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%y = pd_op.data() {name = "y"} : tensor<4xf32>
%0 = pd_op.erfc(%x) : tensor<2x4xf32>
%1 = pd_op.erfc_grad(%x, %x) : tensor<2x4xf32>
%2 = pd_op.hypot(%x, %y) : tensor<2x4xf32>
%3, %4 = pd_op.hypot_grad(%x, %y, %2, %x) : tensor<2x4xf32>, tensor<4xf32>

// CHECK: pd_op.erfc(%x)
// CHECK: pd_op.erfc_grad(%x, %x)
// CHECK: pd_op.hypot(%x, %y) : tensor<2x4xf32>
// CHECK: pd_op.hypot_grad(%x, %y, %2, %x) : tensor<2x4xf32>, tensor<4xf32>
