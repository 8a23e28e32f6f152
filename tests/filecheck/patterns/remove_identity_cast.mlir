// RUN: PATTERN=RemoveIdentityCast --check-each | filecheck %s

// It changes nothing.
%x = pd_op.data() {name = "same"} : tensor<4x4xf32>
%0 = pd_op.cast(%x) {dtype = "float32"} : tensor<4x4xf32>
%1 = pd_op.add(%0, %x) : tensor<4x4xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "same"
// CHECK-NEXT: pd_op.add(%same, %same)

// -----

// Without the copy, the write would reach the other output.
%x = pd_op.data() {name = "written"} : tensor<4x4xf32>
%0 = pd_op.cast(%x) {dtype = "float32"} : tensor<4x4xf32>
%1 = pd_op.relu_(%0) : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "changed"}
pir.shadow_output(%x) {output_name = "unchanged"}

// CHECK-LABEL: name = "written"
// CHECK-NEXT: %0 = pd_op.cast(%written)
// CHECK-NEXT: pd_op.relu_(%0)

// -----

// The dtype changes.
%x = pd_op.data() {name = "narrows"} : tensor<4x4xf32>
%0 = pd_op.cast(%x) {dtype = "float16"} : tensor<4x4xf16>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "narrows"
// CHECK-NEXT: pd_op.cast(%narrows)

// -----

// The copy must keep the old content.
%x = pd_op.data() {name = "source_written"} : tensor<4x4xf32>
%0 = pd_op.cast(%x) {dtype = "float32"} : tensor<4x4xf32>
%1 = pd_op.relu_(%x) : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "source_written"
// CHECK-NEXT: %0 = pd_op.cast(%source_written)

// -----

// A write after the last reader does no harm.
%x = pd_op.data() {name = "written_later"} : tensor<4x4xf32>
%0 = pd_op.cast(%x) {dtype = "float32"} : tensor<4x4xf32>
%1 = pd_op.tanh(%0) : tensor<4x4xf32>
%2 = pd_op.relu_(%x) : tensor<4x4xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "written_later"
// CHECK-NEXT: pd_op.tanh(%written_later)

// -----

// A write to a list reaches its members.
%x = pd_op.data() {name = "through_list"} : tensor<4x4xf32>
%scale = pd_op.data() {name = "scale"} : tensor<1xf32>
%0 = pd_op.cast(%x) {dtype = "float32"} : tensor<4x4xf32>
%1 = pir.combine(%0) : !pir.list<[tensor<4x4xf32>]>
%2, %3 = pd_op.check_finite_and_unscale_(%1, %scale) : !pir.list<[tensor<4x4xf32>]>, tensor<1xi1>
pir.shadow_output(%x) {output_name = "y"}

// CHECK-LABEL: name = "through_list"
// CHECK: %0 = pd_op.cast(%through_list)

// -----

// Nothing else sees the operand, so it can be overwritten in the copy's place.
%x = pd_op.data() {name = "private"} : tensor<4x4xf32>
%0 = pd_op.tanh(%x) : tensor<4x4xf32>
%1 = pd_op.cast(%0) {dtype = "float32"} : tensor<4x4xf32>
%2 = pd_op.relu_(%1) : tensor<4x4xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "private"
// CHECK-NEXT: %0 = pd_op.tanh(%private)
// CHECK-NEXT: pd_op.relu_(%0)

// -----

// Between two jobs, another micro-batch overwrites the variable.
%x = pd_op.data() {name = "other_job", persistable = true} : tensor<4x4xf32>
%w = pd_op.increment_(%x) {job = "forward"} : tensor<4x4xf32>
%0 = pd_op.cast(%x) {dtype = "float32", job = "forward"} : tensor<4x4xf32>
%1 = pd_op.tanh(%0) {job = "backward"} : tensor<4x4xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "other_job"
// CHECK: pd_op.cast(%other_job)

// -----

// The copy stops a gradient.
%x = pd_op.data() {name = "detached"} : tensor<4x4xf32>
%0 = pd_op.cast(%x) {dtype = "float32", stop_gradient = true} : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "detached"
// CHECK-NEXT: pd_op.cast(%detached)

// -----

// Each variable needs an initial value of its own.
pir.startup() ({
  %0 = pd_op.full() {value = 7.0} : tensor<4xf32>
  pir.set_parameter(%0) {parameter_name = "w"}
  %1 = pd_op.cast(%0) {dtype = "float32"} : tensor<4xf32>
  pir.shadow_output(%1) {output_name = "master"}
})

// CHECK-LABEL: pir.startup
// CHECK: pd_op.cast
