// RUN: PATTERN=SumHeadLoss --dce --check-each | filecheck %s

// The sum of all rows.
%x = pd_op.data() {name = "all"} : tensor<2x4x8xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x6xf32>
%label = pd_op.data() {name = "label"} : tensor<2x4xi64>
%none = pir.null() : none
%rows, %s, %a, %b, %c = pir.linear_cross_entropy(%x, %w, %none, %label) {label_smoothing = 0.1} : tensor<2x4xf32>, tensor<2x4xf32>, none, none, none
%axis = pd_op.full_int_array() {value = []} : tensor<0xi64>
%y = pd_op.sum(%rows, %axis) : tensor<f32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "all"
// CHECK: {label_smoothing = 0.1, summed = true}
// CHECK-NEXT: pir.shadow_output

// -----

// Their mean.
%x = pd_op.data() {name = "mean"} : tensor<2x4x8xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x6xf32>
%label = pd_op.data() {name = "label"} : tensor<2x4xi64>
%none = pir.null() : none
%rows, %s, %a, %b, %c = pir.linear_cross_entropy(%x, %w, %none, %label) {label_smoothing = 0.1} : tensor<2x4xf32>, tensor<2x4xf32>, none, none, none
%axis = pd_op.full_int_array() {value = []} : tensor<0xi64>
%y = pd_op.mean(%rows, %axis) : tensor<f32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "mean"
// CHECK: summed = true
// CHECK: pd_op.divide

// -----

// A sum for each sequence.
%x = pd_op.data() {name = "each"} : tensor<2x4x8xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x6xf32>
%label = pd_op.data() {name = "label"} : tensor<2x4xi64>
%none = pir.null() : none
%rows, %s, %a, %b, %c = pir.linear_cross_entropy(%x, %w, %none, %label) {label_smoothing = 0.1} : tensor<2x4xf32>, tensor<2x4xf32>, none, none, none
%axis = pd_op.full_int_array() {value = [1]} : tensor<1xi64>
%y = pd_op.sum(%rows, %axis) : tensor<2xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "each"
// CHECK-NOT: summed
// CHECK: pir.shadow_output

// -----

// The rows are an output too.
%x = pd_op.data() {name = "shown"} : tensor<2x4x8xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x6xf32>
%label = pd_op.data() {name = "label"} : tensor<2x4xi64>
%none = pir.null() : none
%rows, %s, %a, %b, %c = pir.linear_cross_entropy(%x, %w, %none, %label) {label_smoothing = 0.1} : tensor<2x4xf32>, tensor<2x4xf32>, none, none, none
%axis = pd_op.full_int_array() {value = []} : tensor<0xi64>
pir.shadow_output(%rows) {output_name = "rows"}
%y = pd_op.sum(%rows, %axis) : tensor<f32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "shown"
// CHECK-NOT: summed
// CHECK: pd_op.sum
