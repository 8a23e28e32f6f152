// RUN: OPT --fuse | filecheck %s
// RUN: OPT --fuse="loss=false" | filecheck %s --check-prefix=APART

// The patterns build on each other.
%x = pd_op.data() {name = "model"} : tensor<4x8xf32>
%z = pd_op.data() {name = "z"} : tensor<4x8xf32>
%s = pd_op.square(%x) : tensor<4x8xf32>
%axis = pd_op.full_int_array() {value = [-1]} : tensor<1xi64>
%m = pd_op.mean(%s, %axis) {keepdim = true} : tensor<4x1xf32>
%epsilon = pd_op.full() {value = 0.25} : tensor<f32>
%v = pd_op.add(%m, %epsilon) : tensor<4x1xf32>
%r = pd_op.rsqrt(%v) : tensor<4x1xf32>
%n = pd_op.multiply(%x, %r) : tensor<4x8xf32>
%g = pir.parameter() {parameter_name = "g"} : tensor<8xf32>
%h = pd_op.multiply(%n, %g) : tensor<4x8xf32>
%sigmoid = pd_op.sigmoid(%h) : tensor<4x8xf32>
%gate = pd_op.multiply(%h, %sigmoid) : tensor<4x8xf32>
%inner = pd_op.multiply(%gate, %z) : tensor<4x8xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x6xf32>
%label = pd_op.data() {name = "label"} : tensor<4x1xi64>
%logits = pd_op.matmul(%inner, %w) : tensor<4x6xf32>
%softmax, %rows = pd_op.cross_entropy_with_softmax(%logits, %label) : tensor<4x6xf32>, tensor<4x1xf32>
%all = pd_op.full_int_array() {value = []} : tensor<0xi64>
%loss = pd_op.sum(%rows, %all) : tensor<f32>
pir.shadow_output(%loss) {output_name = "loss"}

// CHECK: %[[H:.*]], %{{.*}} = pd_op.rms_norm(%model, %g)
// CHECK-NEXT: %[[INNER:.*]] = pd_op.swiglu(%[[H]], %z)
// CHECK: pir.linear_cross_entropy(%[[INNER]], %w, {{.*}}summed = true
// CHECK-NEXT: pir.shadow_output
// APART: pd_op.swiglu
// APART: pd_op.cross_entropy_with_softmax

// -----

%x = pd_op.data() {name = "x"} : tensor<4x8xf32>
// expected-error @below {{--fuse needs a forward program}}
%y = pd_op.sin(%x) {op_role = "backward"} : tensor<4x8xf32>
