// RUN: pir-opt %s --mlir-print-debuginfo | pir-opt --print-debuginfo --print-op-generic | pir-opt --print-debuginfo | filecheck %s
// RUN: not pir-opt %s --backward 2>&1 | filecheck %s --check-prefix=ERROR

%x = pd_op.data() {name = "x"} : tensor<8xf32> loc(#late)
%0 = pd_op.relu(%x) : tensor<8xf32> loc("layer0"("model.py":11:3))
%1 = pd_op.tanh(%0) : tensor<8xf32> loc(callsite("a.py":1:1 at #later))
%2 = pd_op.exp(%1) : tensor<8xf32> loc("named")
pir.shadow_output(%2) {output_name = "y"} loc(fused<"why">[unknown, "last"("c.py":3:3)])
#late = loc("model.py":20:3)
#later = loc("caller"(#late))

// CHECK:      pd_op.data{{.*}} loc("model.py":20:3)
// CHECK-NEXT: pd_op.relu{{.*}} loc("layer0"("model.py":11:3))
// CHECK-NEXT: pd_op.tanh{{.*}} loc(callsite("a.py":1:1 at "caller"("model.py":20:3)))
// CHECK-NEXT: pd_op.exp{{.*}} loc("named")
// CHECK-NEXT: pir.shadow_output{{.*}} loc(fused<"why">[unknown, "last"("c.py":3:3)])

// ERROR: c.py:3:3: error: cannot tell the loss
