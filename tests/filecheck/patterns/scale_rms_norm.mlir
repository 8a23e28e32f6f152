// RUN: PATTERN=ScaleRmsNorm --dce --check-each | filecheck %s

// A vector becomes the scale.
%x = pd_op.data() {name = "vector"} : tensor<4x8xf32>
%none = pir.null() : none
%g = pd_op.data() {name = "g"} : tensor<8xf32>
%n, %i = pd_op.rms_norm(%x, %none) {normalized_shape = [8]} : tensor<4x8xf32>, tensor<4xf32>
%y = pd_op.multiply(%g, %n) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "vector"
// CHECK: pd_op.rms_norm(%vector, %g)
// CHECK-NEXT: pir.shadow_output

// -----

// Each row has a factor of its own.
%x = pd_op.data() {name = "by_row"} : tensor<4x8xf32>
%none = pir.null() : none
%g = pd_op.data() {name = "g"} : tensor<4x1xf32>
%n, %i = pd_op.rms_norm(%x, %none) {normalized_shape = [8]} : tensor<4x8xf32>, tensor<4xf32>
%y = pd_op.multiply(%g, %n) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "by_row"
// CHECK: pd_op.multiply

// -----

// It has a scale already.
%x = pd_op.data() {name = "scaled"} : tensor<4x8xf32>
%none = pir.null() : none
%g = pd_op.data() {name = "g"} : tensor<8xf32>
%n, %i = pd_op.rms_norm(%x, %g) {normalized_shape = [8]} : tensor<4x8xf32>, tensor<4xf32>
%y = pd_op.multiply(%g, %n) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "scaled"
// CHECK: pd_op.multiply
