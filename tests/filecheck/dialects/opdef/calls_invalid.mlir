// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{takes 2 operands (x, y), not 1}}
%out = pd_op.add(%x) : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{takes 2 operands (x, y), not 3}}
%out = pd_op.add(%x, %x, %x) : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
%null = pir.null() : none
%p = pd_op.full() {value = 0.5} : tensor<1xf32>
// expected-error @below {{has 2 results, not 1}}
%out = pd_op.dropout(%x, %null, %p) : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
%null = pir.null() : none
// expected-error @below {{the operand 'y' cannot be null}}
%out = pd_op.add(%x, %null) : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
%list = pir.combine(%x) : !pir.list<[tensor<2xf32>]>
// expected-error @below {{the operand 'x' should be a tensor}}
%out = pd_op.relu(%list) : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{the operand 'inputs' should be a list}}
%out = pd_op.add_n(%x) : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{the result 'out' should be a tensor}}
%out = pd_op.relu(%x) : !pir.list<[tensor<2xf32>]>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
%axis = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{the result 'out' should be a list}}
%out = pd_op.split_with_num(%x, %axis) {num = 1} : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{its only result cannot be null}}
%out = pd_op.relu(%x) : none

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{result 0 is declared as 2xf16, but the operands give 2xf32}}
%out = pd_op.relu(%x) : tensor<2xf16>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{result 0 is declared as 3xf32, but the operands give 2xf32}}
%out = pd_op.relu(%x) : tensor<3xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{result 0 is declared as 2x1xf32, but the operands give 2xf32}}
%out = pd_op.relu(%x) : tensor<2x1xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
%list = pir.combine(%x, %x) : !pir.list<[tensor<2xf32>, tensor<2xf32>]>
// expected-error @below {{yields 2 results, not 1}}
%out = pir.split(%list) : tensor<2xf32>

// -----

// expected-error @below {{is not a tensor type of Paddle's}}
%out = pd_op.data() {name = "x"} : index

// -----

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%axis = pd_op.full_int_array() {value = [0, 1]} : tensor<2xi64>
// expected-error @below {{axis holds 2 values instead of one}}
%out = pd_op.cumsum(%x, %axis) : tensor<2x4xf32>

// -----

// Too large for 64 bits.
%x = pd_op.data() {name = "x"} : tensor<4xf32>
%axis = pd_op.full() {value = 1.0e30} : tensor<1xf32>
// expected-error @below {{axis is not an integer}}
%out = pd_op.cumsum(%x, %axis) : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{the attribute 'perm' is missing}}
%out = pd_op.transpose(%x) : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{the attribute 'axis' should be of type i32, not 0.5}}
%out = pd_op.softmax(%x) {axis = 0.5} : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{the attribute 'approximate' should be of type bool, not 'yes'}}
%out = pd_op.gelu(%x) {approximate = "yes"} : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{the attribute 'y' should be of type f32, not 'two'}}
%out = pd_op.pow(%x) {y = "two"} : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{the attribute 'perm' should be of type i32[]}}
%out = pd_op.transpose(%x) {perm = ["first"]} : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{unknown dtype 'float8'}}
%out = pd_op.cast(%x) {dtype = "float8"} : tensor<2xf32>
