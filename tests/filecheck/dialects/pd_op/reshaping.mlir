// RUN: ROUNDTRIP

// In a shape, 0 copies a size and -1 takes what is left.
%x = pd_op.data() {name = "x"} : tensor<2x1x6xf32>
%shape = pd_op.full_int_array() {value = [0, 3, -1]} : tensor<3xi64>
%reshaped = pd_op.reshape(%x, %shape) : tensor<2x3x2xf32>
%reshaped_dx = pd_op.reshape_grad(%x, %reshaped) : tensor<2x1x6xf32>
%flat = pd_op.flatten(%x) {start_axis = 0, stop_axis = -1} : tensor<12xf32>
%flat_dx = pd_op.flatten_grad(%x, %flat) : tensor<2x1x6xf32>

// CHECK:      [[shape:%[0-9]+]] = pd_op.full_int_array() {value = [0, 3, -1]} : tensor<3xi64>
// CHECK-NEXT: [[reshaped:%[0-9]+]] = pd_op.reshape(%x, [[shape]]) : tensor<2x3x2xf32>
// CHECK-NEXT: pd_op.reshape_grad(%x, [[reshaped]]) : tensor<2x1x6xf32>
// CHECK-NEXT: [[flat:%[0-9]+]] = pd_op.flatten(%x) {start_axis = 0, stop_axis = -1} : tensor<12xf32>
// CHECK-NEXT: pd_op.flatten_grad(%x, [[flat]]) : tensor<2x1x6xf32>

// Dimensions of size 1.
%axis = pd_op.full_int_array() {value = [1]} : tensor<1xi64>
%squeezed = pd_op.squeeze(%x, %axis) : tensor<2x6xf32>
%squeezed_dx = pd_op.squeeze_grad(%x, %squeezed, %axis) : tensor<2x1x6xf32>
%unsqueezed = pd_op.unsqueeze(%x, %axis) : tensor<2x1x1x6xf32>
%unsqueezed_dx = pd_op.unsqueeze_grad(%x, %unsqueezed, %axis) : tensor<2x1x6xf32>

// CHECK:      [[axis:%[0-9]+]] = pd_op.full_int_array() {value = [1]} : tensor<1xi64>
// CHECK-NEXT: [[squeezed:%[0-9]+]] = pd_op.squeeze(%x, [[axis]]) : tensor<2x6xf32>
// CHECK-NEXT: pd_op.squeeze_grad(%x, [[squeezed]], [[axis]]) : tensor<2x1x6xf32>
// CHECK-NEXT: [[unsqueezed:%[0-9]+]] = pd_op.unsqueeze(%x, [[axis]]) : tensor<2x1x1x6xf32>
// CHECK-NEXT: pd_op.unsqueeze_grad(%x, [[unsqueezed]], [[axis]]) : tensor<2x1x6xf32>

// Another order of dimensions.
%turned = pd_op.transpose(%x) {perm = [2, 0, 1]} : tensor<6x2x1xf32>
%turned_dx = pd_op.transpose_grad(%turned) {perm = [2, 0, 1]} : tensor<2x1x6xf32>

// CHECK:      [[turned:%[0-9]+]] = pd_op.transpose(%x) {perm = [2, 0, 1]} : tensor<6x2x1xf32>
// CHECK-NEXT: pd_op.transpose_grad([[turned]]) {perm = [2, 0, 1]} : tensor<2x1x6xf32>

// Repetition.
%larger = pd_op.full_int_array() {value = [-1, 5, 6]} : tensor<3xi64>
%expanded = pd_op.expand(%x, %larger) : tensor<2x5x6xf32>
%expanded_dx = pd_op.expand_grad(%x, %expanded, %larger) : tensor<2x1x6xf32>
%times = pd_op.full_int_array() {value = [3, 2]} : tensor<2xi64>
%tiled = pd_op.tile(%x, %times) : tensor<2x3x12xf32>
%tiled_dx = pd_op.tile_grad(%x, %tiled, %times) : tensor<2x1x6xf32>

// CHECK:      [[larger:%[0-9]+]] = pd_op.full_int_array() {value = [-1, 5, 6]} : tensor<3xi64>
// CHECK-NEXT: [[expanded:%[0-9]+]] = pd_op.expand(%x, [[larger]]) : tensor<2x5x6xf32>
// CHECK-NEXT: pd_op.expand_grad(%x, [[expanded]], [[larger]]) : tensor<2x1x6xf32>
// CHECK-NEXT: [[times:%[0-9]+]] = pd_op.full_int_array() {value = [3, 2]} : tensor<2xi64>
// CHECK-NEXT: [[tiled:%[0-9]+]] = pd_op.tile(%x, [[times]]) : tensor<2x3x12xf32>
// CHECK-NEXT: pd_op.tile_grad(%x, [[tiled]], [[times]]) : tensor<2x1x6xf32>

// In-place forms.
%squeezed_ = pd_op.squeeze_(%x, %axis) : tensor<2x6xf32>
%unsqueezed_ = pd_op.unsqueeze_(%squeezed_, %axis) : tensor<2x1x6xf32>
%reshaped_ = pd_op.reshape_(%unsqueezed_, %shape) : tensor<2x3x2xf32>
%flat_ = pd_op.flatten_(%reshaped_) {start_axis = 1, stop_axis = 2} : tensor<2x6xf32>

// CHECK:      [[squeezed_:%[0-9]+]] = pd_op.squeeze_(%x, [[axis]]) : tensor<2x6xf32>
// CHECK-NEXT: [[unsqueezed_:%[0-9]+]] = pd_op.unsqueeze_([[squeezed_]], [[axis]]) : tensor<2x1x6xf32>
// CHECK-NEXT: [[reshaped_:%[0-9]+]] = pd_op.reshape_([[unsqueezed_]], [[shape]]) : tensor<2x3x2xf32>
// CHECK-NEXT: pd_op.flatten_([[reshaped_]]) {start_axis = 1, stop_axis = 2} : tensor<2x6xf32>
