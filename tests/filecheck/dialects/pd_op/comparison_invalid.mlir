// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%y = pd_op.data() {name = "y"} : tensor<4xi64>
// expected-error @below {{the dtypes differ: float32 and int64}}
%out = pd_op.equal(%x, %y) : tensor<4xi1>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%y = pd_op.data() {name = "y"} : tensor<3xf32>
// expected-error @below {{the shapes [4] and [3] do not broadcast}}
%out = pd_op.less_than(%x, %y) : tensor<4xi1>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{is declared as 4xf32, but the operands give 4xi1}}
%out = pd_op.isnan(%x) : tensor<4xf32>
