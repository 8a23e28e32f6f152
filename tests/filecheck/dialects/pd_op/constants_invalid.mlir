// RUN: pir-opt --split-input-file --verify-diagnostics %s

// expected-error @below {{dtype is int64, but the result is 4xf32}}
%out = pd_op.data() {dtype = "int64", name = "x"} : tensor<4xf32>

// -----

// expected-error @below {{pd_op.data needs a string attribute 'name'}}
%out = pd_op.data() : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{pd_op.fetch needs a string attribute 'name'}}
%out = pd_op.fetch(%x) : tensor<4xf32>

// -----

// expected-error @below {{the attribute 'value' is missing}}
%out = pd_op.full() : tensor<4xf32>

// -----

// expected-error @below {{is declared as 3xi64, but the operands give 2xi64}}
%out = pd_op.full_int_array() {value = [1, 2]} : tensor<3xi64>
