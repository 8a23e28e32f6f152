// RUN: ROUNDTRIP

// Reductions whose gradient reads only the operand's shape.
%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%axis = pd_op.full_int_array() {value = [1]} : tensor<1xi64>
%sum = pd_op.sum(%x, %axis) {dtype = "float32", keepdim = true} : tensor<2x1xf32>
%sum_dx = pd_op.sum_grad(%x, %sum, %axis) {keepdim = true} : tensor<2x4xf32>
%every = pd_op.full_int_array() {value = []} : tensor<0xi64>
%mean = pd_op.mean(%x, %every) : tensor<f32>
%mean_dx = pd_op.mean_grad(%x, %mean, %every) {reduce_all = true} : tensor<2x4xf32>

// CHECK:      [[axis:%[0-9]+]] = pd_op.full_int_array() {value = [1]} : tensor<1xi64>
// CHECK-NEXT: [[sum:%[0-9]+]] = pd_op.sum(%x, [[axis]]) {dtype = "float32", keepdim = true} : tensor<2x1xf32>
// CHECK-NEXT: pd_op.sum_grad(%x, [[sum]], [[axis]]) {keepdim = true} : tensor<2x4xf32>
// CHECK-NEXT: [[every:%[0-9]+]] = pd_op.full_int_array() {value = []} : tensor<0xi64>
// CHECK-NEXT: [[mean:%[0-9]+]] = pd_op.mean(%x, [[every]]) : tensor<f32>
// CHECK-NEXT: pd_op.mean_grad(%x, [[mean]], [[every]]) {reduce_all = true} : tensor<2x4xf32>

// Reductions whose gradient reads the result.
%dout = pd_op.data() {name = "dout"} : tensor<2xf32>
%max = pd_op.max(%x, %axis) {keepdim = false} : tensor<2xf32>
%max_dx = pd_op.max_grad(%x, %max, %dout, %axis) : tensor<2x4xf32>
%min = pd_op.min(%x, %axis) {keepdim = false} : tensor<2xf32>
%min_dx = pd_op.min_grad(%x, %min, %dout, %axis) : tensor<2x4xf32>
%prod = pd_op.prod(%x, %axis) {keepdim = false} : tensor<2xf32>
%prod_dx = pd_op.prod_grad(%x, %prod, %dout, %axis) : tensor<2x4xf32>

// CHECK:      [[max:%[0-9]+]] = pd_op.max(%x, [[axis]]) {keepdim = false} : tensor<2xf32>
// CHECK-NEXT: pd_op.max_grad(%x, [[max]], %dout, [[axis]]) : tensor<2x4xf32>
// CHECK-NEXT: [[min:%[0-9]+]] = pd_op.min(%x, [[axis]]) {keepdim = false} : tensor<2xf32>
// CHECK-NEXT: pd_op.min_grad(%x, [[min]], %dout, [[axis]]) : tensor<2x4xf32>
// CHECK-NEXT: [[prod:%[0-9]+]] = pd_op.prod(%x, [[axis]]) {keepdim = false} : tensor<2xf32>
// CHECK-NEXT: pd_op.prod_grad(%x, [[prod]], %dout, [[axis]]) : tensor<2x4xf32>

// Quantifiers.
%flags = pd_op.data() {name = "flags"} : tensor<2x4xi1>
%any = pd_op.any(%flags) {axis = [0]} : tensor<4xi1>
%all = pd_op.all(%flags) {axis = [-1], keepdim = true} : tensor<2x1xi1>

// CHECK:      pd_op.any(%flags) {axis = [0]} : tensor<4xi1>
// CHECK-NEXT: pd_op.all(%flags) {axis = [-1], keepdim = true} : tensor<2x1xi1>

// Positions.
%last = pd_op.full() {value = -1} : tensor<1xi64>
%largest = pd_op.argmax(%x, %last) {dtype = "int32", keepdims = true} : tensor<2x1xi32>
%smallest = pd_op.argmin(%x, %last) {flatten = true} : tensor<i64>

// CHECK:      [[last:%[0-9]+]] = pd_op.full() {value = -1} : tensor<1xi64>
// CHECK-NEXT: pd_op.argmax(%x, [[last]]) {dtype = "int32", keepdims = true} : tensor<2x1xi32>
// CHECK-NEXT: pd_op.argmin(%x, [[last]]) {flatten = true} : tensor<i64>

// Running sums.
%running = pd_op.cumsum(%x, %last) {flatten = true} : tensor<8xf32>
%running_dx = pd_op.cumsum_grad(%x, %running, %last) {flatten = true} : tensor<2x4xf32>
%running_ = pd_op.cumsum_(%x, %last) {exclusive = true, reverse = true} : tensor<2x4xf32>

// CHECK:      [[running:%[0-9]+]] = pd_op.cumsum(%x, [[last]]) {flatten = true} : tensor<8xf32>
// CHECK-NEXT: pd_op.cumsum_grad(%x, [[running]], [[last]]) {flatten = true} : tensor<2x4xf32>
// CHECK-NEXT: pd_op.cumsum_(%x, [[last]]) {exclusive = true, reverse = true} : tensor<2x4xf32>

// The sum of squares.
%norm = pd_op.squared_l2_norm(%x) : tensor<1xf32>
%norm_dx = pd_op.squared_l2_norm_grad(%x, %norm) : tensor<2x4xf32>

// CHECK:      [[norm:%[0-9]+]] = pd_op.squared_l2_norm(%x) : tensor<1xf32>
// CHECK-NEXT: pd_op.squared_l2_norm_grad(%x, [[norm]]) : tensor<2x4xf32>
