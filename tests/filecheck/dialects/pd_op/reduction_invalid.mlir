// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%axis = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
// expected-error @below {{axis 2 is out of range for a tensor of rank 2}}
%out = pd_op.mean(%x, %axis) : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%axis = pd_op.full_int_array() {value = [1, -1]} : tensor<2xi64>
// expected-error @below {{axis [1, -1] names a dimension twice}}
%out = pd_op.sum(%x, %axis) : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%dout = pd_op.data() {name = "dout"} : tensor<4xf32>
%axis = pd_op.full_int_array() {value = [1]} : tensor<1xi64>
// expected-error @below {{out_grad is 4xf32, not of shape [2]}}
%out = pd_op.sum_grad(%x, %dout, %axis) : tensor<2x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%axis = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{dtype should be int32 or int64, not float32}}
%out = pd_op.argmax(%x, %axis) {dtype = "float32"} : tensor<f32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x0xf32>
%axis = pd_op.full() {value = 1} : tensor<1xi64>
// expected-error @below {{2x0xf32 has no elements to choose from}}
%out = pd_op.argmin(%x, %axis) : tensor<2xi64>

// -----

// The axis counts the dimensions of the flattened tensor.
%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%axis = pd_op.full() {value = 1} : tensor<1xi64>
// expected-error @below {{axis 1 is out of range for a tensor of rank 1}}
%out = pd_op.cumsum(%x, %axis) {flatten = true} : tensor<8xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xi32>
// expected-error @below {{takes floats, not int32}}
%out = pd_op.squared_l2_norm(%x) : tensor<1xi32>
