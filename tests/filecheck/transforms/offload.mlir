// RUN: pir-opt %s --backward --optimizer -o %t.step
// RUN: pir-opt %t.step --offload=kinds=activations --check-each | filecheck %s --check-prefix ACTIVATIONS
// RUN: pir-opt %t.step --offload=kinds=optimizer --check-each -o %t.optimizer
// RUN: pir-opt %t.optimizer --print-op-generic | pir-opt | filecheck %s --check-prefix STATE
// RUN: pir-check --strict %t.step %t.optimizer
// RUN: pir-opt %t.step --offload=kinds=weights --check-each | filecheck %s --check-prefix WEIGHTS
// RUN: not pir-opt %t.optimizer --offload 2>&1 | filecheck %s --check-prefix TWICE
// RUN: not pir-opt %t.step --offload=kinds=all 2>&1 | filecheck %s --check-prefix KINDS

%x = pd_op.data() {name = "x"} : tensor<16x8xf32>
%first = pir.parameter() {parameter_name = "first"} : tensor<8x8xf32>
%frozen = pir.parameter() {parameter_name = "frozen", stop_gradient = [true]} : tensor<8x8xf32>
%last = pir.parameter() {parameter_name = "last"} : tensor<8x8xf32>
%a = pd_op.matmul(%x, %first) : tensor<16x8xf32>
%b = pd_op.sin(%a) : tensor<16x8xf32>
%c = pd_op.matmul(%b, %frozen) : tensor<16x8xf32>
%d = pd_op.matmul(%c, %last) : tensor<16x8xf32>
%loss = pd_op.squared_l2_norm(%d) : tensor<1xf32>
pir.shadow_output(%loss) {output_name = "loss"}

// A matmul runs between the start of each transfer and its wait.
// ACTIVATIONS:      %[[A:.*]] = pd_op.matmul(%x, %first)
// ACTIVATIONS:      %[[LEAVING:.*]] = pir.offload(%[[A]])
// ACTIVATIONS:      pd_op.matmul(
// ACTIVATIONS:      %[[AWAY:.*]] = pir.wait(%[[LEAVING]], %[[A]])
// ACTIVATIONS:      %[[COMING:.*]] = pir.fetch(%[[AWAY]])
// ACTIVATIONS:      pd_op.matmul_grad(
// ACTIVATIONS:      %[[BACK:.*]] = pir.wait(%[[COMING]])
// ACTIVATIONS:      pd_op.cos(%[[BACK]])

// STATE:     %first_moment1_0 = pd_op.data() {name = "first_moment1_0", on_host = true
// STATE:     %[[COMING:.*]] = pir.fetch(%first_moment1_0)
// STATE:     %[[COPY:.*]] = pir.wait(%[[COMING]])
// STATE:     pd_op.adamw_(%first, %{{[0-9]+}}, %learning_rate_0, %[[COPY]],
// STATE:     pir.write_back_(%[[COPY]], %first_moment1_0)

// The frozen weight only ever goes one way.
// WEIGHTS:     %frozen = pir.parameter() {on_host = true
// WEIGHTS:     pir.fetch(%frozen)
// WEIGHTS-NOT: pir.write_back_(%{{.*}}, %frozen)
// WEIGHTS:     pir.write_back_(%{{.*}}, %first)
// WEIGHTS-NOT: pir.write_back_(%{{.*}}, %frozen)

// TWICE: error: the program offloads already
// KINDS: the kinds are activations, optimizer, weights
