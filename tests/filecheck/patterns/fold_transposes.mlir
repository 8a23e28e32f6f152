// RUN: PATTERN=FoldTransposes --check-each | filecheck %s

// Two orders make one.
%x = pd_op.data() {name = "twice"} : tensor<2x2x2xf32>
%0 = pd_op.transpose(%x) {perm = [1, 2, 0]} : tensor<2x2x2xf32>
%1 = pd_op.transpose(%0) {perm = [1, 0, 2]} : tensor<2x2x2xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "twice"
// CHECK: pd_op.transpose(%twice) {perm = [2, 1, 0]}

// -----

// The source changes in between.
%x = pd_op.data() {name = "written"} : tensor<2x2x2xf32>
%0 = pd_op.transpose(%x) {perm = [1, 2, 0]} : tensor<2x2x2xf32>
%w = pd_op.relu_(%x) : tensor<2x2x2xf32>
%1 = pd_op.transpose(%0) {perm = [1, 0, 2]} : tensor<2x2x2xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "written"
// CHECK-NEXT: %0 = pd_op.transpose(%written)
// CHECK: pd_op.transpose(%0)

// -----

// The middle value changes.
%x = pd_op.data() {name = "middle_written"} : tensor<2x2x2xf32>
%0 = pd_op.transpose(%x) {perm = [1, 2, 0]} : tensor<2x2x2xf32>
%w = pd_op.relu_(%0) : tensor<2x2x2xf32>
%1 = pd_op.transpose(%0) {perm = [1, 0, 2]} : tensor<2x2x2xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "middle_written"
// CHECK-NEXT: %0 = pd_op.transpose(%middle_written)
// CHECK: pd_op.transpose(%0)

// -----

// The first one stops a gradient.
%x = pd_op.data() {name = "detached"} : tensor<2x2x2xf32>
%0 = pd_op.transpose(%x) {perm = [1, 2, 0], stop_gradient = true} : tensor<2x2x2xf32>
%1 = pd_op.transpose(%0) {perm = [1, 0, 2]} : tensor<2x2x2xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "detached"
// CHECK-NEXT: %0 = pd_op.transpose(%detached)
// CHECK: pd_op.transpose(%0)

// -----

// The user has placed the middle value.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<2x2x2xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "placed"} : !s
%0 = pd_op.transpose(%x) {perm = [1, 2, 0]} : !s
%1 = pd_op.transpose(%0) {perm = [1, 0, 2]} : !s
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "placed"
// CHECK-NEXT: %0 = pd_op.transpose(%placed)
// CHECK: pd_op.transpose(%0)

// -----

// The first one runs in another job.
%x = pd_op.data() {name = "other_job"} : tensor<2x2x2xf32>
%0 = pd_op.transpose(%x) {perm = [1, 2, 0], job = "recv_forward"} : tensor<2x2x2xf32>
%1 = pd_op.transpose(%0) {perm = [1, 0, 2]} : tensor<2x2x2xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "other_job"
// CHECK-NEXT: %0 = pd_op.transpose(%other_job)
// CHECK: pd_op.transpose(%0)
