// RUN: PATTERN=FuseHeadLoss --dce --check-each | filecheck %s

// A product and its loss.
%x = pd_op.data() {name = "plain"} : tensor<4x8xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<6x8xf32>
%label = pd_op.data() {name = "label"} : tensor<4x1xi64>
%p = pd_op.matmul(%x, %w) {transpose_y = true} : tensor<4x6xf32>
%l = pd_op.assign(%p) : tensor<4x6xf32>
%softmax, %y = pd_op.cross_entropy_with_softmax(%l, %label) {ignore_index = 3} : tensor<4x6xf32>, tensor<4x1xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "plain"
// CHECK-NOT: pd_op.matmul
// CHECK: pir.linear_cross_entropy(%plain, %w, {{.*}}ignore_index = 3, transpose_y = true}

// -----

// With a bias and a soft cap.
%x = pd_op.data() {name = "capped"} : tensor<4x8xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<6x8xf32>
%label = pd_op.data() {name = "label"} : tensor<4x1xi64>
%p = pd_op.matmul(%x, %w) {transpose_y = true} : tensor<4x6xf32>
%b = pir.parameter() {parameter_name = "b"} : tensor<6xf32>
%cap = pd_op.full() {value = 2.0} : tensor<f32>
%s = pd_op.add(%p, %b) : tensor<4x6xf32>
%d = pd_op.divide(%s, %cap) : tensor<4x6xf32>
%t = pd_op.tanh(%d) : tensor<4x6xf32>
%l = pd_op.multiply(%t, %cap) : tensor<4x6xf32>
%softmax, %y = pd_op.cross_entropy_with_softmax(%l, %label) : tensor<4x6xf32>, tensor<4x1xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "capped"
// CHECK: pir.linear_cross_entropy(%capped, %w, %b, %{{[0-9]*}}) {ignore_index = -100, soft_cap = 2.0, transpose_y = true}

// -----

// The bias comes after the cap.
%x = pd_op.data() {name = "late"} : tensor<4x8xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<6x8xf32>
%label = pd_op.data() {name = "label"} : tensor<4x1xi64>
%p = pd_op.matmul(%x, %w) {transpose_y = true} : tensor<4x6xf32>
%b = pir.parameter() {parameter_name = "b"} : tensor<6xf32>
%t = pd_op.tanh(%p) : tensor<4x6xf32>
%l = pd_op.add(%t, %b) : tensor<4x6xf32>
%softmax, %y = pd_op.cross_entropy_with_softmax(%l, %label) : tensor<4x6xf32>, tensor<4x1xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "late"
// CHECK-NOT: linear_cross
// CHECK: pir.shadow_output

// -----

// The logits are an output too.
%x = pd_op.data() {name = "shown"} : tensor<4x8xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<6x8xf32>
%label = pd_op.data() {name = "label"} : tensor<4x1xi64>
%p = pd_op.matmul(%x, %w) {transpose_y = true} : tensor<4x6xf32>
%l = pd_op.assign(%p) : tensor<4x6xf32>
%softmax, %y = pd_op.cross_entropy_with_softmax(%l, %label) : tensor<4x6xf32>, tensor<4x1xf32>
pir.shadow_output(%l) {output_name = "logits"}
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "shown"
// CHECK: pd_op.cross_entropy_with_softmax

// -----

// So is the softmax.
%x = pd_op.data() {name = "softmax"} : tensor<4x8xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<6x8xf32>
%label = pd_op.data() {name = "label"} : tensor<4x1xi64>
%p = pd_op.matmul(%x, %w) {transpose_y = true} : tensor<4x6xf32>
%l = pd_op.assign(%p) : tensor<4x6xf32>
%softmax, %y = pd_op.cross_entropy_with_softmax(%l, %label) : tensor<4x6xf32>, tensor<4x1xf32>
pir.shadow_output(%softmax) {output_name = "p"}
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "softmax"
// CHECK: pd_op.cross_entropy_with_softmax

// -----

// The classes are the rows.
%x = pd_op.data() {name = "rows"} : tensor<4x8xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<6x8xf32>
%label = pd_op.data() {name = "label"} : tensor<1x6xi64>
%p = pd_op.matmul(%x, %w) {transpose_y = true} : tensor<4x6xf32>
%l = pd_op.assign(%p) : tensor<4x6xf32>
%softmax, %y = pd_op.cross_entropy_with_softmax(%l, %label) {axis = 0} : tensor<4x6xf32>, tensor<1x6xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "rows"
// CHECK-NOT: linear_cross
// CHECK: pir.shadow_output
