// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<8xf32>
%shape = pd_op.full_int_array() {value = [-1, -1]} : tensor<2xi64>
// expected-error @below {{[-1, -1] may hold one -1 and nothing lower}}
%out = pd_op.reshape(%x, %shape) : tensor<2x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<8xf32>
%shape = pd_op.full_int_array() {value = [8, 0]} : tensor<2xi64>
// expected-error @below {{a 0 has no dimension to copy}}
%out = pd_op.reshape(%x, %shape) : tensor<8x1xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<8xf32>
%shape = pd_op.full_int_array() {value = [2, 3]} : tensor<2xi64>
// expected-error @below {{cannot reshape [8] to [2, 3]}}
%out = pd_op.reshape(%x, %shape) : tensor<2x3xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<8xf32>
%shape = pd_op.full_int_array() {value = [-1, 3]} : tensor<2xi64>
// expected-error @below {{cannot reshape [8] to [-1, 3]}}
%out = pd_op.reshape(%x, %shape) : tensor<2x3xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<8xf32>
%dout = pd_op.data() {name = "dout"} : tensor<2x3xf32>
// expected-error @below {{out_grad is 2x3xf32, which cannot be reshaped to 8xf32}}
%out = pd_op.reshape_grad(%x, %dout) : tensor<8xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
// expected-error @below {{start_axis 1 comes after stop_axis 0}}
%out = pd_op.flatten(%x) {start_axis = 1, stop_axis = 0} : tensor<8xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4x1xf32>
%axis = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
// expected-error @below {{axis 2 is out of range for a tensor of rank 2}}
%out = pd_op.squeeze(%x, %axis) : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
// expected-error @below {{perm [0, 0] is not an order of 2 dimensions}}
%out = pd_op.transpose(%x) {perm = [0, 0]} : tensor<2x2xf32>

// -----

%dout = pd_op.data() {name = "dout"} : tensor<2x4xf32>
// expected-error @below {{perm [0] is not an order of 2 dimensions}}
%out = pd_op.transpose_grad(%dout) {perm = [0]} : tensor<2x4xf32>

// -----

// Fewer dimensions.
%x = pd_op.data() {name = "x"} : tensor<1x4xf32>
%shape = pd_op.full_int_array() {value = [4]} : tensor<1xi64>
// expected-error @below {{cannot expand [1, 4] to [4]}}
%out = pd_op.expand(%x, %shape) : tensor<4xf32>

// -----

// A new dimension has no size to keep.
%x = pd_op.data() {name = "x"} : tensor<4xf32>
%shape = pd_op.full_int_array() {value = [-1, 4]} : tensor<2xi64>
// expected-error @below {{cannot expand [4] to [-1, 4]}}
%out = pd_op.expand(%x, %shape) : tensor<1x4xf32>

// -----

// Only a size of 1 can grow.
%x = pd_op.data() {name = "x"} : tensor<2xf32>
%shape = pd_op.full_int_array() {value = [4]} : tensor<1xi64>
// expected-error @below {{cannot expand [2] to [4]}}
%out = pd_op.expand(%x, %shape) : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%times = pd_op.full_int_array() {value = [-2]} : tensor<1xi64>
// expected-error @below {{repeat_times [-2] holds a negative count}}
%out = pd_op.tile(%x, %times) : tensor<8xf32>
