// RUN: pir-opt --split-input-file --verify-diagnostics %s

// The gradient op has all the forward op's operands.
%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%w = pd_op.data() {name = "w"} : tensor<4x3xf32>
%dout = pd_op.data() {name = "dout"} : tensor<2x4xf32>
// expected-error @below {{out_grad is 2x4xf32, but the forward op yields 2x3xf32}}
%dx, %dw = pd_op.matmul_grad(%x, %w, %dout) : tensor<2x4xf32>, tensor<4x3xf32>

// -----

// It has only the forward op's result.
%y = pd_op.data() {name = "y"} : tensor<4xf32>
%dout = pd_op.data() {name = "dout"} : tensor<3xf32>
// expected-error @below {{out_grad is 3xf32, but the forward op yields 4xf32}}
%out = pd_op.relu_grad(%y, %dout) : tensor<3xf32>

// -----

// The forward op's checks apply.
%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
// expected-error @below {{it contracts 4 with 2}}
%dx, %dw = pd_op.matmul_grad(%x, %x, %x) : tensor<2x4xf32>, tensor<2x4xf32>

// -----

// A gradient has the type of its operand.
%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%y = pd_op.data() {name = "y"} : tensor<4xf32>
// expected-error @below {{result 1 is declared as 2x4xf32, but the operands give 4xf32}}
%dx, %dy = pd_op.add_grad(%x, %y, %x) : tensor<2x4xf32>, tensor<2x4xf32>
