// RUN: ROUNDTRIP

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%i = pd_op.data() {name = "i"} : tensor<2x4xi64>
%none = pd_op.data() {name = "none"} : tensor<0xi64>
%0 = pd_op.bitwise_and(%i, %i) : tensor<2x4xi64>
%1 = pd_op.bitwise_or(%i, %i) : tensor<2x4xi64>
%2 = pd_op.bitwise_xor(%i, %i) : tensor<2x4xi64>
%3 = pd_op.bitwise_left_shift(%i, %i) : tensor<2x4xi64>
%4 = pd_op.bitwise_right_shift(%i, %i) : tensor<2x4xi64>
%5 = pd_op.bitwise_not(%i) : tensor<2x4xi64>
%6 = pd_op.atan(%x) : tensor<2x4xf32>
%7 = pd_op.atan_grad(%x, %x) : tensor<2x4xf32>
%8 = pd_op.set_value_with_tensor(%x, %x, %none, %none, %none) : tensor<2x4xf32>
%9 = pd_op.set_value(%x, %none, %none, %none) {shape = [1], values = [2.0]} : tensor<2x4xf32>
%10 = pd_op.set_value_(%x, %none, %none, %none) {shape = [1], values = [2.0]} : tensor<2x4xf32>

// CHECK: pd_op.bitwise_and(%i, %i)
// CHECK: pd_op.bitwise_or(%i, %i)
// CHECK: pd_op.bitwise_xor(%i, %i)
// CHECK: pd_op.bitwise_left_shift(%i, %i)
// CHECK: pd_op.bitwise_right_shift(%i, %i)
// CHECK: pd_op.bitwise_not(%i)
// CHECK: pd_op.atan(%x)
// CHECK: pd_op.atan_grad(%x, %x)
// CHECK: pd_op.set_value_with_tensor(%x, %x, %none, %none, %none)
// CHECK: pd_op.set_value(%x, %none, %none, %none) {shape = [1], values = [2.0]}
// CHECK: pd_op.set_value_(%x, %none, %none, %none) {shape = [1], values = [2.0]}
