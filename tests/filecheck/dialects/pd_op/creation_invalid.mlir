// RUN: pir-opt --split-input-file --verify-diagnostics %s

%value = pd_op.full() {value = 1.0} : tensor<1xf32>
%shape = pd_op.full_int_array() {value = [2, -3]} : tensor<2xi64>
// expected-error @below {{the shape [2, -3] holds a negative size}}
%out = pd_op.full_with_tensor(%value, %shape) : tensor<2x3xf32>

// -----

%value = pd_op.data() {name = "value"} : tensor<2xf32>
%shape = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
// expected-error @below {{value should hold one element, but is 2xf32}}
%out = pd_op.full_with_tensor(%value, %shape) : tensor<2xf32>

// -----

%start = pd_op.full() {value = 1} : tensor<1xi64>
%end = pd_op.full() {value = 8} : tensor<1xi64>
%step = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{there is no range from 1 to 8 by 0}}
%out = pd_op.arange(%start, %end, %step) : tensor<7xi64>

// -----

// expected-error @below {{2 values do not fill 3xf32}}
%out = pd_op.assign_value() {values = [1.0, 2.0]} : tensor<3xf32>

// -----

// A dynamic size.
// expected-error @below {{1 values do not fill ?xf32}}
%out = pd_op.assign_value() {values = [1.0]} : tensor<?xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<3xf32>
// expected-error @below {{2 values do not fill 3xf32}}
%out = pd_op.assign_value_(%x) {values = [1.0, 2.0]} : tensor<3xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%classes = pd_op.full() {value = 3} : tensor<1xi64>
// expected-error @below {{x should hold int32 or int64 indices, not float32}}
%out = pd_op.one_hot(%x, %classes) : tensor<4x3xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xi64>
%classes = pd_op.full() {value = -3} : tensor<1xi64>
// expected-error @below {{num_classes is -3}}
%out = pd_op.one_hot(%x, %classes) : tensor<4x3xf32>
