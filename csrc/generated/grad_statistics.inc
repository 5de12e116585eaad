// Generated from the rule grad_statistics. Do not edit.
namespace fusedopt {

struct Stage0 : StageDefaults {
  static constexpr unsigned kReads = 0b10;  // grad
  static constexpr int kSlots = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float grad_factor_;
  };

  static FUSEDOPT_INLINE void per_tensor(const Scalars& tensor, Coefficients& k) {
    const double grad_scale_ = tensor.option(0);
    const double grad_factor_ = 1.0 / grad_scale_;
    k.grad_factor_ = float(grad_factor_);
  }

  static FUSEDOPT_INLINE void elementwise(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad_ = x[1];
    const Floats scaled_grad_ = grad_ * k.grad_factor_;
    const Floats square_ = scaled_grad_ * scaled_grad_;
    terms[0] = square_;
    terms[1] = square_ - square_;
  }
};

FUSEDOPT_STAGE_KERNELS(Stage0, fusedopt_grad_statistics_per_tensor_0, fusedopt_grad_statistics_elementwise_0)

}  // namespace fusedopt
