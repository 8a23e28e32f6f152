// RUN: ROUNDTRIP

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%y = pd_op.data() {name = "y"} : tensor<4xf32>
%0 = pd_op.erfc(%x) : tensor<2x4xf32>
%1 = pd_op.erfc_grad(%x, %x) : tensor<2x4xf32>
%2 = pd_op.hypot(%x, %y) : tensor<2x4xf32>
%3, %4 = pd_op.hypot_grad(%x, %y, %2, %x) : tensor<2x4xf32>, tensor<4xf32>
%5 = pd_op.fmod(%x, %y) : tensor<2x4xf32>
%6, %7 = pd_op.fmod_grad(%x, %y, %x) : tensor<2x4xf32>, tensor<4xf32>
%8 = pd_op.rectify(%x) : tensor<2x4xf32>
%9 = pd_op.rectify_grad(%8, %x) : tensor<2x4xf32>
%10 = pd_op.straight_through(%8, %x) : tensor<2x4xf32>

// CHECK: pd_op.erfc(%x)
// CHECK: pd_op.erfc_grad(%x, %x)
// CHECK: pd_op.hypot(%x, %y) : tensor<2x4xf32>
// CHECK: pd_op.hypot_grad(%x, %y, %2, %x) : tensor<2x4xf32>, tensor<4xf32>
// CHECK: pd_op.fmod(%x, %y) : tensor<2x4xf32>
// CHECK: pd_op.fmod_grad(%x, %y, %x) : tensor<2x4xf32>, tensor<4xf32>
// CHECK: pd_op.rectify(%x)
// CHECK: pd_op.rectify_grad(%8, %x)
// CHECK: pd_op.straight_through(%8, %x)
