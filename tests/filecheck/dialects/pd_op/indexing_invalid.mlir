// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<4x4xf32>
%starts = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%ends = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
// expected-error @below {{each of the axes [0, 1] needs one range}}
%out = pd_op.slice(%x, %starts, %ends) {axes = [0, 1]} : tensor<2x2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<f32>
%starts = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%ends = pd_op.full_int_array() {value = [1]} : tensor<1xi64>
// expected-error @below {{a tensor of rank 0 cannot be sliced}}
%out = pd_op.slice(%x, %starts, %ends) {axes = [0]} : tensor<f32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%starts = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%ends = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
// expected-error @below {{axis 1 is out of range for a tensor of rank 1}}
%out = pd_op.slice(%x, %starts, %ends) {axes = [1]} : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%starts = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%ends = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
// expected-error @below {{decrease_axis [0] needs sizes of 1, but the slice has shape [2]}}
%out = pd_op.slice(%x, %starts, %ends) {axes = [0], decrease_axis = [0]} : tensor<f32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%zero = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%ends = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
// expected-error @below {{a stride cannot be 0}}
%out = pd_op.strided_slice(%x, %zero, %ends, %zero) {axes = [0]} : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%fill = pd_op.full() {value = 0.0} : tensor<1xf32>
// expected-error @below {{paddings [1, 1] should hold two counts for each dimension of 2x4xf32}}
%out = pd_op.pad(%x, %fill) {paddings = [1, 1]} : tensor<4x4xf32>

// -----

// A negative count.
%x = pd_op.data() {name = "x"} : tensor<4xf32>
%fill = pd_op.full() {value = 0.0} : tensor<1xf32>
// expected-error @below {{paddings [-1, 0] should hold two counts}}
%out = pd_op.pad(%x, %fill) {paddings = [-1, 0]} : tensor<3xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%axis = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{index should hold int32 or int64 indices, not float32}}
%out = pd_op.gather(%x, %x, %axis) : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%index = pd_op.data() {name = "index"} : tensor<2x2xi64>
%axis = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{index should be a scalar, a vector or a column, not 2x2xi64}}
%out = pd_op.gather(%x, %index, %axis) : tensor<2x2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<f32>
%index = pd_op.data() {name = "index"} : tensor<2xi64>
%axis = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{x needs at least one dimension}}
%out = pd_op.gather(%x, %index, %axis) : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{x needs at least two dimensions, but is 4xf32}}
%out = pd_op.tril(%x) : tensor<4xf32>
