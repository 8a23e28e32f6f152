// RUN: pir-opt --split-input-file --verify-diagnostics %s

%parts = pir.combine() : !pir.list<[]>
%axis = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{the list is empty}}
%out = pd_op.concat(%parts, %axis) : tensor<0xf32>

// -----

%a = pd_op.data() {name = "a"} : tensor<4xf32>
%b = pd_op.data() {name = "b"} : tensor<2x4xf32>
%parts = pir.combine(%a, %b) : !pir.list<[tensor<4xf32>, tensor<2x4xf32>]>
%axis = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{[4xf32, 2x4xf32] need one rank, above 0}}
%out = pd_op.concat(%parts, %axis) : tensor<3x4xf32>

// -----

%a = pd_op.data() {name = "a"} : tensor<2x4xf32>
%b = pd_op.data() {name = "b"} : tensor<2x3xf32>
%parts = pir.combine(%a, %b) : !pir.list<[tensor<2x4xf32>, tensor<2x3xf32>]>
%axis = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{the shapes of [2x4xf32, 2x3xf32] do not match}}
%out = pd_op.concat(%parts, %axis) : tensor<4x4xf32>

// -----

%a = pd_op.data() {name = "a"} : tensor<4xf32>
%b = pd_op.data() {name = "b"} : tensor<4xf16>
%parts = pir.combine(%a, %b) : !pir.list<[tensor<4xf32>, tensor<4xf16>]>
%axis = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{the dtypes differ: float32 and float16}}
%out = pd_op.concat(%parts, %axis) : tensor<8xf32>

// -----

%parts = pir.combine() : !pir.list<[]>
// expected-error @below {{the list is empty}}
%out = pd_op.stack(%parts) : tensor<0xf32>

// -----

%a = pd_op.data() {name = "a"} : tensor<4xf32>
%b = pd_op.data() {name = "b"} : tensor<3xf32>
%parts = pir.combine(%a, %b) : !pir.list<[tensor<4xf32>, tensor<3xf32>]>
// expected-error @below {{the shapes of [4xf32, 3xf32] do not match}}
%out = pd_op.stack(%parts) : tensor<2x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<f32>
%axis = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{a tensor of rank 0 cannot be split}}
%out = pd_op.split_with_num(%x, %axis) {num = 1} : !pir.list<[tensor<f32>]>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%sections = pd_op.full_int_array() {value = [-1, -1]} : tensor<2xi64>
%axis = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{sections [-1, -1] should be sizes, with at most one -1}}
%out = pd_op.split(%x, %sections, %axis) : !pir.list<[tensor<2xf32>, tensor<2xf32>]>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%sections = pd_op.full_int_array() {value = [2, 3]} : tensor<2xi64>
%axis = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{sections [2, 3] do not add up to 4}}
%out = pd_op.split(%x, %sections, %axis) : !pir.list<[tensor<2xf32>, tensor<3xf32>]>

// -----

// Nothing is left for the -1.
%x = pd_op.data() {name = "x"} : tensor<4xf32>
%sections = pd_op.full_int_array() {value = [5, -1]} : tensor<2xi64>
%axis = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{sections [5, -1] do not add up to 4}}
%out = pd_op.split(%x, %sections, %axis) : !pir.list<[tensor<5xf32>, tensor<0xf32>]>

// -----

%x = pd_op.data() {name = "x"} : tensor<5xf32>
%axis = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{a dimension of size 5 cannot be cut into 2 equal pieces}}
%out = pd_op.split_with_num(%x, %axis) {num = 2} : !pir.list<[tensor<3xf32>, tensor<2xf32>]>
