// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<4xi32>
// expected-error @below {{takes floats, not int32}}
%out = pd_op.sin(%x) : tensor<4xi32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%y = pd_op.data() {name = "y"} : tensor<3xf32>
// expected-error @below {{the shapes [2, 4] and [3] do not broadcast}}
%out = pd_op.add(%x, %y) : tensor<2x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%y = pd_op.data() {name = "y"} : tensor<4xf16>
// expected-error @below {{the dtypes differ: float32 and float16}}
%out = pd_op.multiply(%x, %y) : tensor<4xf32>

// -----

// Broadcasting would grow the operand that is overwritten.
%x = pd_op.data() {name = "x"} : tensor<4xf32>
%y = pd_op.data() {name = "y"} : tensor<2x4xf32>
// expected-error @below {{2x4xf32 cannot be written over 4xf32}}
%out = pd_op.add_(%x, %y) : tensor<2x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{only axis = -1, which is NumPy's broadcasting, is supported}}
%dx, %dy = pd_op.add_grad(%x, %x, %x) {axis = 0} : tensor<4xf32>, tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xi64>
// expected-error @below {{takes floats, not int64}}
%out = pd_op.swiglu(%x, %x) : tensor<4xi64>

// -----

// swiglu does not broadcast.
%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%y = pd_op.data() {name = "y"} : tensor<4xf32>
// expected-error @below {{mismatched shapes 2x4xf32 and 4xf32}}
%out = pd_op.swiglu(%x, %y) : tensor<2x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x5xf32>
%null = pir.null() : none
// expected-error @below {{the last dimension of 2x5xf32 cannot be halved}}
%out = pd_op.swiglu(%x, %null) : tensor<2x2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{the condition should be bool, not float32}}
%out = pd_op.where(%x, %x, %x) : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{needs a dtype to cast to}}
%out = pd_op.cast(%x) {dtype = "Undefined"} : tensor<4xf32>

// -----

// assign_out_ does not broadcast.
%x = pd_op.data() {name = "x"} : tensor<4xf32>
%output = pd_op.data() {name = "output"} : tensor<2x4xf32>
// expected-error @below {{4xf32 cannot be written over 2x4xf32}}
%out = pd_op.assign_out_(%x, %output) : tensor<2x4xf32>

// -----

%terms = pir.combine() : !pir.list<[]>
// expected-error @below {{the list is empty}}
%out = pd_op.add_n(%terms) : tensor<4xf32>

// -----

// add_n does not broadcast.
%x = pd_op.data() {name = "x"} : tensor<4xf32>
%y = pd_op.data() {name = "y"} : tensor<1xf32>
%terms = pir.combine(%x, %y) : !pir.list<[tensor<4xf32>, tensor<1xf32>]>
// expected-error @below {{mismatched shapes 4xf32 and 1xf32}}
%out = pd_op.add_n(%terms) : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%values = pd_op.data() {name = "values"} : tensor<4xi64>
%empty = pd_op.full_int_array() {value = []} : tensor<0xi64>
// expected-error @below {{the dtypes differ: float32 and int64}}
%out = pd_op.set_value_with_tensor_(%x, %values, %empty, %empty, %empty) : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%empty = pd_op.full_int_array() {value = []} : tensor<0xi64>
// expected-error @below {{each axis needs a start, an end and a step}}
%out = pd_op.set_value_with_tensor_(%x, %x, %empty, %empty, %empty) {axes = [0]} : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<f32>
%zero = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%one = pd_op.full_int_array() {value = [1]} : tensor<1xi64>
// expected-error @below {{a tensor of rank 0 cannot be sliced}}
%out = pd_op.set_value_with_tensor_(%x, %x, %zero, %one, %one) {axes = [0]} : tensor<f32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%zero = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%ends = pd_op.full_int_array() {value = [4]} : tensor<1xi64>
// expected-error @below {{a step cannot be 0}}
%out = pd_op.set_value_with_tensor_(%x, %x, %zero, %ends, %zero) {axes = [0]} : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%one = pd_op.full_int_array() {value = [1]} : tensor<1xi64>
%ends = pd_op.full_int_array() {value = [3]} : tensor<1xi64>
// expected-error @below {{4xf32 does not broadcast to a slice of shape [2]}}
%out = pd_op.set_value_with_tensor_(%x, %x, %one, %ends, %one) {axes = [0]} : tensor<4xf32>
