// RUN: OPT --decompose | filecheck %s

// A gradient op is the backward of its op's decomposition. The forward product is not computed again.
!t = tensor<4x6x6xf32>
%x = pd_op.data() {name = "product"} : !t
%g = pd_op.data() {name = "g"} : !t
%dx, %dy = "pd_op.bmm_grad"(%x, %x, %g) : (!t, !t, !t) -> (!t, !t)
pir.shadow_output(%dy) {output_name = "dy"}

// CHECK-LABEL: name = "product"
// CHECK-NEXT:  name = "g"
// CHECK-NEXT:  {{%[0-9]+}}, [[dy:%[0-9]+]] = pd_op.matmul_grad(%product, %product, %g)
// CHECK-NEXT:  pir.shadow_output([[dy]])

// -----

// This one reads the result, so it shares the forward op's decomposition, whose input is then overwritten.
!t = tensor<4xf32>
%x = pd_op.data() {name = "shared"} : !t
%g = pd_op.data() {name = "g"} : !t
%y = "pd_op.elu_"(%x) {alpha = 1.0} : (!t) -> !t
%dx = "pd_op.elu_grad"(%x, %y, %g) {alpha = 1.0} : (!t, !t, !t) -> !t
pir.shadow_output(%dx) {output_name = "dx"}

// CHECK-LABEL: name = "shared"
// CHECK:       [[copy:%[0-9]+]] = pd_op.assign(%shared)
// CHECK:       [[positive:%[0-9]+]] = pd_op.greater_than([[copy]],
// CHECK:       pd_op.assign_out_({{%[0-9]+}}, %shared)
// CHECK:       pd_op.where_grad([[positive]], [[copy]]

// -----

// Nothing sees this write.
!t = tensor<4xf32>
%x = pd_op.data() {name = "unseen"} : !t
%0 = pd_op.tanh(%x) : !t
%1 = "pd_op.log1p_"(%0) : (!t) -> !t
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "unseen"
// CHECK-NEXT:  pd_op.tanh
// CHECK-NEXT:  pd_op.log1p(
// CHECK-NEXT:  pir.shadow_output

// -----

!t = tensor<4xf32>
%y = pd_op.data() {name = "alone"} : !t
// expected-warning @below {{pd_op.relu6_grad stays an unknown op, because its forward op is not there}}
%dx = "pd_op.relu6_grad"(%y, %y) : (!t, !t) -> !t

// CHECK-LABEL: name = "alone"
// CHECK-NEXT:  "pd_op.relu6_grad"
