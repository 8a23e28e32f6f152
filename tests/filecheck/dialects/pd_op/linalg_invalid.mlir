// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<f32>
%y = pd_op.data() {name = "y"} : tensor<4xf32>
// expected-error @below {{the operands need at least one dimension}}
%out = pd_op.matmul(%x, %y) : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
// expected-error @below {{mismatched shapes 2x4xf32 and 2x4xf32: it contracts 4 with 2}}
%out = pd_op.matmul(%x, %x) : tensor<2x4xf32>

// -----

// The batch dimensions.
%x = pd_op.data() {name = "x"} : tensor<2x4x4xf32>
%y = pd_op.data() {name = "y"} : tensor<3x4x4xf32>
// expected-error @below {{the shapes [2] and [3] do not broadcast}}
%out = pd_op.matmul(%x, %y) : tensor<2x4x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4x4xf32>
%y = pd_op.data() {name = "y"} : tensor<4x4xbf16>
// expected-error @below {{the dtypes differ: float32 and bfloat16}}
%out = pd_op.matmul(%x, %y) : tensor<4x4xf32>
