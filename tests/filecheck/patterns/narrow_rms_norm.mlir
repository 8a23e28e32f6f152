// RUN: PATTERN=NarrowRmsNorm --dce --check-each | filecheck %s

// Both casts go.
%x = pd_op.data() {name = "both"} : tensor<4x8xbf16>
%none = pir.null() : none
%w = pd_op.cast(%x) {dtype = "float32"} : tensor<4x8xf32>
%n, %i = pd_op.rms_norm(%w, %none) {normalized_shape = [8]} : tensor<4x8xf32>, tensor<4xf32>
%y = pd_op.cast(%n) {dtype = "bfloat16"} : tensor<4x8xbf16>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "both"
// CHECK-NOT: pd_op.cast
// CHECK: pd_op.rms_norm(%both, %{{.*}} : tensor<4x8xbf16>, tensor<4xf32>
// CHECK-NEXT: pir.shadow_output

// -----

// The result is of another type than the operand.
%x = pd_op.data() {name = "differs"} : tensor<4x8xbf16>
%none = pir.null() : none
%w = pd_op.cast(%x) {dtype = "float32"} : tensor<4x8xf32>
%n, %i = pd_op.rms_norm(%w, %none) {normalized_shape = [8]} : tensor<4x8xf32>, tensor<4xf32>
%y = pd_op.cast(%n) {dtype = "float16"} : tensor<4x8xf16>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "differs"
// CHECK: pd_op.cast(%differs)
// CHECK: pd_op.cast
