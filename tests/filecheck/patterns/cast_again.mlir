// RUN: PATTERN=CastAgain --check-each | filecheck %s

// Backward widens for itself.
%x = pd_op.data() {name = "again"} : tensor<4x8xbf16>
%w = pd_op.cast(%x) {dtype = "float32"} : tensor<4x8xf32>
%a = pd_op.sin(%w) : tensor<4x8xf32>
%y = pd_op.sin_grad(%w, %a) {op_role = "backward"} : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "again"
// CHECK: pd_op.sin(
// CHECK-NEXT: %[[COPY:.*]] = pd_op.cast(%again) {dtype = "float32", op_role = "backward"}
// CHECK-NEXT: pd_op.sin_grad(%[[COPY]],

// -----

// Both readers are of one phase.
%x = pd_op.data() {name = "near"} : tensor<4x8xbf16>
%w = pd_op.cast(%x) {dtype = "float32"} : tensor<4x8xf32>
%a = pd_op.sin(%w) : tensor<4x8xf32>
%y = pd_op.sin_grad(%w, %a) {op_role = "forward"} : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "near"
// CHECK: pd_op.sin(
// CHECK-NEXT: pd_op.sin_grad

// -----

// The source changes in between.
%x = pd_op.data() {name = "written"} : tensor<4x8xbf16>
%w = pd_op.cast(%x) {dtype = "float32"} : tensor<4x8xf32>
%a = pd_op.sin(%w) : tensor<4x8xf32>
%r = pd_op.relu_(%x) : tensor<4x8xbf16>
%y = pd_op.sin_grad(%w, %a) {op_role = "backward"} : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "written"
// CHECK: pd_op.relu_
// CHECK-NEXT: pd_op.sin_grad
